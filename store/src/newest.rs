//! A volume's newest state. That is one snapshot, unless jobs in separate directories have just stored theirs at once.

use std::cmp::Reverse;
use std::path::Path;

use anyhow::Result;

use crate::blobs::Blobs;
use crate::graft::{NewTrees, graft};
use crate::snapshot::{Roots, Snapshot};
use crate::versions::Versions;

#[derive(Clone, Debug)]
pub struct Newest {
    pub base: Snapshot,
    /// Each has a newer form of some directory than the base has. The next snapshot joins them all.
    pub others: Vec<Snapshot>,
}

/// The directories that `snapshots` have in a newer form than `base` does, each with the snapshot to take it from, and
/// in the order in which to do so. Also returns the versions of the result.
fn newer_directories<'a>(base: &Snapshot, snapshots: &[&'a Snapshot]) -> (Vec<(&'a Path, &'a Snapshot)>, Versions) {
    let mut versions = base.versions.clone();
    let mut candidates = Vec::new();
    for &snapshot in snapshots {
        for (directory, &version) in &snapshot.versions.directories {
            if version > versions.of(directory) {
                candidates.push((version, directory, snapshot));
            }
        }
    }
    // A directory may lie within another, so the older one must come first.
    candidates.sort_by_key(|&(version, _, snapshot)| (version, Reverse(snapshot.number), snapshot.id));

    let mut newer = Vec::new();
    for (version, directory, snapshot) in candidates {
        if version > versions.of(directory) {
            versions.directories.insert(directory.clone(), version);
            newer.push((directory.as_path(), snapshot));
        }
    }
    (newer, versions)
}

impl From<Snapshot> for Newest {
    fn from(base: Snapshot) -> Self {
        Self { base, others: Vec::new() }
    }
}

impl Newest {
    /// The state that has all the work of these snapshots, if there are any.
    pub(crate) fn among<'a>(snapshots: impl Iterator<Item = &'a Snapshot>) -> Option<Self> {
        let snapshots: Vec<_> = snapshots.collect();
        // Only the one with the highest floor is sure to have all that the others no longer list.
        let base =
            *snapshots.iter().max_by_key(|snapshot| (snapshot.versions.floor, snapshot.number, snapshot.time))?;
        let (newer, _) = newer_directories(base, &snapshots);
        let mut others: Vec<_> = newer.into_iter().map(|(_, snapshot)| snapshot).collect();
        others.sort_by_key(|snapshot| snapshot.id);
        others.dedup_by_key(|snapshot| snapshot.id);
        Some(Self { base: base.clone(), others: others.into_iter().cloned().collect() })
    }

    pub fn snapshots(&self) -> impl Iterator<Item = &Snapshot> {
        std::iter::once(&self.base).chain(&self.others)
    }

    /// The highest of its snapshots' numbers.
    pub fn number(&self) -> u64 {
        self.snapshots().map(|snapshot| snapshot.number).fold(0, u64::max)
    }

    /// Whether it is one snapshot, which no job in a directory of its own is going to remove.
    pub fn is_settled(&self) -> bool {
        self.others.is_empty() && !self.base.is_commit_of_directory()
    }

    pub(crate) fn versions(&self) -> Versions {
        newer_directories(&self.base, &Vec::from_iter(&self.others)).1
    }

    /// Puts its trees together.
    pub(crate) fn roots(&self, blobs: &Blobs, new_trees: NewTrees) -> Result<Roots> {
        let (newer, _) = newer_directories(&self.base, &Vec::from_iter(&self.others));
        let mut roots = self.base.roots();
        for (directory, snapshot) in newer {
            roots = graft(blobs, new_trees, roots, snapshot.roots(), directory)?;
        }
        Ok(roots)
    }
}
