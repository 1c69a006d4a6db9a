//! The initramfs archive (the kernel's "initramfs buffer format").

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, ensure};

use super::tree::{Content, MERGED, Tree};
use crate::layout;

const DIRECTORY: usize = 0o040_755;
const FILE: usize = 0o100_644;
const PROGRAM: usize = 0o100_755;
const LINK: usize = 0o120_777;

/// The whole image lives in each guest's memory, and the firmware loads it below 4 GiB.
pub(super) const MAX_BYTES: usize = 2 << 30;

/// Everything belongs to root, and nobody else may write to it.
pub(super) fn pack(tree: &Tree) -> Result<Vec<u8>> {
    let mut archive = Vec::new();
    let parents: BTreeSet<_> = tree.0.keys().flat_map(|path| path.ancestors().skip(1)).collect();
    for parent in parents.into_iter().filter(|parent| parent.parent().is_some()) {
        let is_file = tree.0.get(parent).is_some_and(|entry| !matches!(entry.content, Content::Directory));
        ensure!(!is_file, "{} is a file or link in the image, so nothing can be put under it", parent.display());
        append(&mut archive, parent, DIRECTORY, &[]);
    }
    for name in MERGED {
        append(&mut archive, Path::new(name), LINK, format!("usr/{name}").as_bytes());
    }
    for (path, entry) in tree.0.iter().filter(|(path, _)| path.parent().is_some()) {
        match &entry.content {
            Content::Directory => append(&mut archive, path, DIRECTORY, &[]),
            Content::File { data, executable } => {
                append(&mut archive, path, if *executable { PROGRAM } else { FILE }, data)
            }
            Content::Link(target) => append(&mut archive, path, LINK, target.as_os_str().as_bytes()),
        }
        ensure!(archive.len() <= MAX_BYTES, "the image exceeds 2 GiB: bring data in with --stage-in instead");
    }
    append(&mut archive, Path::new(layout::END_MARK), FILE, &[]);
    append(&mut archive, Path::new("TRAILER!!!"), 0, &[]);
    Ok(archive)
}

fn append(archive: &mut Vec<u8>, path: &Path, mode: usize, data: &[u8]) {
    let name = path.strip_prefix("/").unwrap_or(path).as_os_str().as_bytes();
    archive.extend(b"070701");
    // Inode, mode, user, group, links, time, size, four device numbers, the name's size and a checksum.
    for field in [0, mode, 0, 0, 1, 0, data.len(), 0, 0, 0, 0, name.len() + 1, 0] {
        archive.extend(format!("{field:08x}").bytes());
    }
    for part in [&[name, b"\0"].concat()[..], data] {
        archive.extend_from_slice(part);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
