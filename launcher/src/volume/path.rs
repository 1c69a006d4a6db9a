//! Paths within a volume. They never follow a link.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use secmpi_store::{Entry, Kind, Store, Tree};

const MAX_NAME: usize = 255;

pub(super) fn name_of(entry: &Entry) -> &OsStr {
    OsStr::from_bytes(&entry.name)
}

/// `path` from the volume's top, such as `/data/input`.
pub(super) fn within(path: &Path) -> Result<PathBuf> {
    ensure!(!path.components().any(|part| part == Component::ParentDir), "a path in a volume cannot hold `..`");
    ensure!(path.iter().all(|name| name.len() <= MAX_NAME), "a name in a volume has at most {MAX_NAME} bytes");
    Ok(Path::new("/").join(path).components().collect())
}

pub(super) fn list(store: &Store, tree: Tree, path: &Path) -> Result<Vec<Entry>> {
    store.list(tree).with_context(|| format!("cannot list {path:?}"))
}

/// A directory that nobody has given a mode or times.
pub(super) fn plain_directory(tree: Tree) -> Entry {
    let now = SystemTime::now();
    let kind = Kind::Directory(tree);
    Entry { name: Vec::new(), kind, mode: 0o755, modified: now, accessed: now, changed: now, hard_link: None }
}

pub(super) fn children(store: &Store, entry: &Entry, path: &Path) -> Result<Vec<Entry>> {
    let Kind::Directory(tree) = entry.kind else { bail!("{path:?} is not a directory") };
    list(store, tree, path)
}

pub(super) fn find(store: &Store, path: &Path) -> Result<Entry> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Ok(plain_directory(store.root()));
    };
    let found = children(store, &find(store, parent)?, parent)?.into_iter().find(|entry| name_of(entry) == name);
    found.with_context(|| format!("there is no {path:?}; `secmpi volume ls` shows what there is"))
}
