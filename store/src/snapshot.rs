//! One snapshot, and its file. What secmpi adds to restic's format stands in the file's tags.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rustic_core::jiff::tz::TimeZone;
use rustic_core::jiff::{SignedDuration, Timestamp};
use rustic_core::repofile::SnapshotFile;
use serde::{Deserialize, Serialize};

use crate::entry::Tree;
use crate::id::Id;
use crate::objects::{Class, missing};
use crate::repository::Repository;

/// The version in the tag `secmpi=`. Only the two tags below need version 2, so a snapshot without them has version 1.
const VERSION: u64 = 2;
const COMMIT_TAG: &str = "commit";
const ASIDE_TAG: &str = "aside";

/// The newest snapshot that the owner has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    pub snapshot: Id,
    pub number: u64,
}

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub id: Id,
    /// Above that of every snapshot that it follows.
    pub number: u64,
    pub time: Timestamp,
    /// Who wrote it.
    pub name: String,
    pub root: Tree,
    /// It was made for an `fsync`, and its job removes it once it has written another.
    pub is_commit: bool,
    /// Its job had lost the lock. It can be read and reverted to, but is never the volume's newest.
    pub is_aside: bool,
    /// The one before it, and any others that it makes good for.
    pub(crate) follows: BTreeSet<Id>,
}

/// What a file in the store's `snapshots/` turned out to be.
pub(crate) enum Found {
    Ours(Snapshot),
    /// restic itself made it, of this tree. It is no part of the volume.
    Foreign(Id),
    Nothing,
}

impl Snapshot {
    pub fn pin(&self) -> Pin {
        Pin { snapshot: self.id, number: self.number }
    }

    pub fn read(repository: &Repository, id: Id) -> Result<Self> {
        let ours = if let Found::Ours(snapshot) = Self::find(repository, id)? { Some(snapshot) } else { None };
        ours.with_context(|| missing(Class::Snapshot.name(id)))
    }

    pub(crate) fn find(repository: &Repository, id: Id) -> Result<Found> {
        let Some(file) = repository.find::<SnapshotFile>(Class::Snapshot.name(id))? else { return Ok(Found::Nothing) };
        let root = (*file.tree).into();
        let number_after = |prefix| file.tags.iter().find_map(|tag| tag.strip_prefix(prefix)?.parse::<u64>().ok());
        let Some(version) = number_after("secmpi=") else { return Ok(Found::Foreign(root)) };
        ensure!(
            version <= VERSION,
            "it has format version {version}, and this secmpi reads up to version {VERSION}; upgrade secmpi"
        );
        Ok(Found::Ours(Self {
            id,
            number: number_after("number=").with_context(|| format!("snapshot {id:.8} has no number"))?,
            time: file.time.timestamp(),
            root: Tree { id: root, has_hard_links: true },
            is_commit: file.tags.contains(COMMIT_TAG),
            is_aside: file.tags.contains(ASIDE_TAG),
            follows: file.parents.iter().map(|parent| (**parent).into()).collect(),
            name: file.label,
        }))
    }

    /// A volume's first snapshot. It has no ID until it is sealed.
    pub(crate) fn first(root: Tree, name: &str) -> Self {
        Self {
            id: Id::default(),
            number: 1,
            time: Timestamp::now(),
            name: name.into(),
            root,
            is_commit: false,
            is_aside: false,
            follows: BTreeSet::new(),
        }
    }

    /// The snapshot after this one. It has no ID until it is sealed.
    pub(crate) fn next(&self, root: Tree, name: &str) -> Self {
        // A node's clock may be anything, and restic takes the latest by time.
        let time = Timestamp::now().max(self.time + SignedDuration::from_millis(1));
        Self { number: self.number + 1, time, follows: [self.id].into(), ..Self::first(root, name) }
    }

    /// Returns its file, and takes that file's ID.
    pub(crate) fn seal(&mut self, repository: &Repository) -> Result<Bytes> {
        let version = if self.is_commit || self.is_aside { VERSION } else { 1 };
        let mut tags = vec![format!("secmpi={version}"), format!("number={}", self.number)];
        tags.extend(self.is_commit.then(|| COMMIT_TAG.into()));
        tags.extend(self.is_aside.then(|| ASIDE_TAG.into()));
        let file = SnapshotFile {
            time: self.time.to_zoned(TimeZone::UTC),
            program_version: concat!("secmpi ", env!("CARGO_PKG_VERSION")).into(),
            parent: self.follows.first().map(|id| id.rustic()),
            parents: self.follows.iter().map(|id| id.rustic()).collect(),
            tree: self.root.id.rustic(),
            label: self.name.clone(),
            paths: "/".parse()?,
            tags: tags.join(",").parse()?,
            ..SnapshotFile::default()
        };
        let sealed = repository.seal(&file)?;
        self.id = Id::of(&sealed);
        Ok(sealed)
    }

    pub(crate) fn write(mut self, repository: &Repository) -> Result<Self> {
        repository.objects.add(Class::Snapshot, self.seal(repository)?)?;
        Ok(self)
    }

    /// Whether this makes `commit` needless: the same job wrote both, and this one later.
    pub(crate) fn replaces(&self, commit: &Self) -> bool {
        let is_same_writer = self.name == commit.name && self.is_aside == commit.is_aside;
        commit.is_commit && is_same_writer && self.number > commit.number
    }
}
