//! Following a snapshot to every chunk, to name the files that cannot be read.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Error, Result};

use crate::blobs::Blobs;
use crate::entry::{Chunk, Kind, Tree};
use crate::id::Id;

/// Each directory below `root` that cannot be listed, and each file with a chunk that fails `check`. The directories in
/// `seen` are passed over, and the others are added to it.
pub(crate) fn unreadable_files(
    blobs: &Blobs,
    root: Tree,
    seen: &mut HashSet<Id>,
    check: impl Fn(&Chunk) -> Result<()>,
) -> Vec<(PathBuf, Error)> {
    let mut unreadable = Vec::new();
    let mut directories = vec![(PathBuf::from("/"), root)];
    while let Some((directory, tree)) = directories.pop() {
        if !seen.insert(tree.id) {
            continue;
        }
        let entries = match blobs.list(tree) {
            Ok(entries) => entries,
            Err(error) => {
                unreadable.push((directory, error));
                continue;
            }
        };
        for entry in entries {
            let path = directory.join(OsStr::from_bytes(&entry.name));
            match entry.kind {
                Kind::Directory(tree) => directories.push((path, tree)),
                Kind::File(chunks) => unreadable.extend(chunks.iter().try_for_each(&check).err().map(|e| (path, e))),
                _ => {}
            }
        }
    }
    unreadable
}
