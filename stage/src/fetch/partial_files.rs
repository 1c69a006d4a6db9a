//! Where results wait until all have come. They must reach their names by renaming, so each mount has its own place.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Access, AtFlags, CWD, StatxFlags, access, statx};
use tempfile::TempDir;

use super::merge::{Content, Item};
use crate::disk::{self, Disk, PARTIAL};
use crate::file_system::FileSystem;
use crate::paths::parent;
use crate::text::cannot;

pub(super) struct PartialFiles {
    pub files: BTreeMap<PathBuf, PartialFile>,
    /// Each is locked for as long as it is in use, and removed with this.
    _directories: Vec<(TempDir, fs::File)>,
}

pub(super) struct PartialFile {
    /// The topmost directory from which the result's name can be reached by renaming.
    pub anchor: PathBuf,
    pub waiting: PathBuf,
}

impl PartialFiles {
    /// Checks that there is room for `items` below `into`, and gives each a place to wait.
    pub fn prepare(into: &Path, label: &str, items: &BTreeMap<PathBuf, Item>) -> Result<Self> {
        fs::create_dir_all(into).with_context(|| cannot("write in", into))?;
        let (mut anchors, mut groups) = (HashMap::new(), BTreeMap::<PathBuf, Vec<_>>::new());
        for (name, item) in items.iter().filter(|(_, item)| item.content != Content::Directory) {
            let anchor = anchors.entry(parent(name)).or_insert_with(|| anchor(into, parent(name)));
            groups.entry(anchor.clone()).or_default().push((name, &item.entry));
        }
        let prefix = format!("{PARTIAL}{label}-");
        groups.keys().map(PathBuf::as_path).chain([into]).for_each(|anchor| sweep(anchor, &prefix));

        let (mut files, mut directories) = (BTreeMap::new(), Vec::new());
        for (anchor, group) in groups {
            Disk.check_room(&anchor, disk::sizes(group.iter().map(|(_, entry)| *entry)).1)?;
            let made = TempDir::with_prefix_in(&prefix, &anchor).and_then(|made| Ok((fs::File::open(&made)?, made)));
            let (lock, directory) = made.with_context(|| cannot("write in", &anchor))?;
            // Some network file systems have no locks. There, of two fetches at once one may fail.
            let _ = lock.try_lock();
            for (number, (name, _)) in group.into_iter().enumerate() {
                let waiting = directory.path().join(number.to_string());
                files.insert(name.clone(), PartialFile { anchor: anchor.clone(), waiting });
            }
            directories.push((directory, lock));
        }
        Ok(Self { files, _directories: directories })
    }
}

/// The directories below `into` that `items` go to, and that may lie on another file system than `into` does.
pub(super) fn directories_elsewhere(into: &Path, items: &BTreeMap<PathBuf, Item>) -> Vec<PathBuf> {
    // A directory that is there already adds nothing to its parent.
    let exists_as_directory = |name: &Path| into.join(name).symlink_metadata().is_ok_and(|found| found.is_dir());
    let written = items.iter().filter(|(name, item)| item.content != Content::Directory || !exists_as_directory(name));
    let directories = BTreeSet::from_iter(written.map(|(name, _)| parent(name)));
    let elsewhere = directories.into_iter().filter(|directory| anchor(into, directory) != into);
    elsewhere.map(|directory| into.join(directory)).collect()
}

fn anchor(into: &Path, directory: &Path) -> PathBuf {
    let mount = |path: &Path| {
        let found = statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).ok()?;
        Some((found.stx_mnt_id, found.stx_dev_major, found.stx_dev_minor))
    };
    let (mut anchor, mut path) = (into.to_owned(), into.to_owned());
    for part in directory {
        path.push(part);
        if path.is_dir() && (mount(&path) != mount(&anchor) || access(&anchor, Access::WRITE_OK).is_err()) {
            anchor.clone_from(&path);
        }
    }
    anchor
}

/// Removes what a fetch of the same job left when it was killed.
fn sweep(anchor: &Path, prefix: &str) {
    for entry in fs::read_dir(anchor).into_iter().flatten().flatten() {
        let is_in_use = |lock: fs::File| matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock));
        if entry.file_name().to_string_lossy().starts_with(prefix) && !fs::File::open(entry.path()).is_ok_and(is_in_use)
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
