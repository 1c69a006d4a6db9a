//! The user's own files: `--add PATH[=DESTINATION]`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::cpio::MAX_BYTES;
use super::tree::{Content, Tree, normal};

/// The guest mounts file systems over these, which would hide what is put there.
pub(super) const MOUNT_POINTS: [&str; 5] = ["/dev", "/proc", "/run", "/sys", "/tmp"];

pub(super) fn read(additions: &[String]) -> Result<Tree> {
    let mut tree = Tree::default();
    let mut room = MAX_BYTES as u64;
    for addition in additions {
        let (source, destination) = place(addition)?;
        copy(&mut tree, &source, &destination, &mut room)?;
    }
    Ok(tree)
}

fn place(addition: &str) -> Result<(PathBuf, PathBuf)> {
    let (source, destination) = match addition.rsplit_once("=/") {
        Some((source, destination)) => (source, Some(destination)),
        None => (addition, None),
    };
    let real = fs::canonicalize(source).with_context(|| format!("cannot add {source}"))?;
    let name = Path::new(source).file_name().or(real.file_name()).unwrap_or_default();
    let destination = match destination {
        Some(directory) if directory.ends_with('/') && !real.is_dir() => normal(Path::new(directory)).join(name),
        Some(path) => normal(Path::new(path)),
        None => Path::new(if real.is_dir() { "/opt" } else { "/usr/local/bin" }).join(name),
    };
    Ok((real, destination))
}

fn copy(tree: &mut Tree, source: &Path, destination: &Path, room: &mut u64) -> Result<()> {
    let unreadable = || format!("cannot add {}", source.display());
    if let Some(mount) = MOUNT_POINTS.iter().find(|mount| destination.starts_with(mount)) {
        bail!("the guest mounts a file system over {mount}: add {} somewhere else, such as /opt", source.display());
    }
    let metadata = fs::symlink_metadata(source).with_context(unreadable)?;
    if metadata.is_dir() {
        tree.insert(destination, Content::Directory);
        for entry in fs::read_dir(source).with_context(unreadable)? {
            let entry = entry.with_context(unreadable)?;
            copy(tree, &entry.path(), &destination.join(entry.file_name()), room)?;
        }
        return Ok(());
    }
    ensure!(!tree.0.contains_key(&normal(destination)), "two added files would be {}", destination.display());
    if metadata.is_symlink() {
        tree.insert(destination, Content::Link(fs::read_link(source).with_context(unreadable)?));
    } else {
        ensure!(metadata.is_file(), "{} is not a file, directory or link", source.display());
        *room = room.checked_sub(metadata.len()).context("the added files exceed 2 GiB: use --stage-in for data")?;
        tree.file(destination, fs::read(source).with_context(unreadable)?, metadata.permissions().mode() & 0o100 != 0);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_and_directories_go_where_the_manual_says() {
        let scratch = tempfile::tempdir().unwrap();
        let case = scratch.path().join("case");
        fs::create_dir(&case).unwrap();
        fs::write(case.join("app"), "x").unwrap();
        let case = case.display();
        let tree = read(&[
            format!("{case}"),
            format!("{case}/app"),
            format!("{case}/app=/bin/b"),
            format!("{case}/app=/srv/"),
        ]);
        let tree = tree.unwrap();
        for path in ["/opt/case/app", "/usr/local/bin/app", "/usr/bin/b", "/srv/app"] {
            assert_eq!(tree.read(Path::new(path)), Some(&b"x"[..]), "{path}");
        }

        let refusal = |additions: &[String]| read(additions).err().unwrap().to_string();
        assert!(refusal(&[format!("{case}=/tmp/case")]).contains("mounts a file system over /tmp"));
        assert!(refusal(&[format!("{case}/app"), format!("{case}/app")]).contains("two added files"));
        assert!(refusal(&[format!("{case}/absent")]).contains("cannot add"));
    }
}
