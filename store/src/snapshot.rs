//! One snapshot, and its file. What secmpi adds to restic's format stands in the file's tags, and in fields
//! whose names begin with `secmpi_`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::entry::Tree;
use crate::id::Id;
use crate::objects::{Class, missing};
use crate::repository::Repository;
use crate::versions::Versions;

/// The highest version in the tag `secmpi=`. A snapshot has the lowest that will do: 1, or 2 with one of the two tags
/// below, or 3 if its writer was confined to a directory.
const VERSION: u64 = 3;
/// Far from where counting on would overflow.
const MAX_NUMBER: u64 = 1 << 62;
const COMMIT_TAG: &str = "commit";
const ASIDE_TAG: &str = "aside";

/// The newest snapshot that the owner has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    pub snapshot: Id,
    pub number: u64,
}

/// The two trees of a snapshot.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Roots {
    pub files: Tree,
    /// Each file as an owner last put or staged it. Where `files` differs from this, a job has made the change.
    pub inputs: Option<Tree>,
}

impl Roots {
    pub(crate) fn are_same_as(&self, other: &Self) -> bool {
        self.files.id == other.files.id && self.inputs.map(|tree| tree.id) == other.inputs.map(|tree| tree.id)
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct SnapshotFile {
    time: Timestamp,
    program_version: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<Id>,
    parents: Vec<Id>,
    tree: Id,
    label: String,
    paths: Vec<String>,
    tags: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    secmpi_inputs: Option<Id>,
    #[serde(skip_serializing_if = "Option::is_none")]
    secmpi_directory: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    secmpi_versions: Option<Versions>,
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
    /// See [`Roots::inputs`].
    pub(crate) inputs: Option<Tree>,
    /// Its writer could change only what is below this.
    pub directory: Option<PathBuf>,
    pub(crate) versions: Versions,
    /// It was made for an `fsync`, and its job removes it once it has written another.
    pub is_commit: bool,
    /// Its job had lost the lock. It can be read and reverted to, but is never the volume's newest.
    pub is_aside: bool,
    /// The one before it, and any others that it makes good for.
    pub(crate) follows: BTreeSet<Id>,
}

/// What a file in the store's `snapshots/` turned out to be.
pub(crate) enum Found {
    Ours(Box<Snapshot>),
    /// restic itself made it, of this tree. It is no part of the volume.
    Foreign(Id),
    Nothing,
}

impl Found {
    pub fn ours(&self) -> Option<&Snapshot> {
        if let Self::Ours(snapshot) = self { Some(snapshot) } else { None }
    }
}

impl Snapshot {
    pub fn roots(&self) -> Roots {
        Roots { files: self.root, inputs: self.inputs }
    }

    /// Whether a snapshot with this ID came just before it.
    pub fn has_parent(&self, id: Id) -> bool {
        self.follows.contains(&id)
    }

    /// Such a commit is never pinned, and no snapshot of a directory names it as a parent.
    pub fn is_commit_of_directory(&self) -> bool {
        self.is_commit && self.directory.is_some()
    }

    pub fn pin(&self) -> Pin {
        Pin { snapshot: self.id, number: self.number }
    }

    pub fn read(repository: &Repository, id: Id) -> Result<Self> {
        Self::find(repository, id)?.ours().cloned().with_context(|| missing(Class::Snapshot.name(id)))
    }

    pub(crate) fn find(repository: &Repository, id: Id) -> Result<Found> {
        let Some(file) = repository.find::<SnapshotFile>(Class::Snapshot.name(id))? else { return Ok(Found::Nothing) };
        let number_after = |prefix| file.tags.iter().find_map(|tag| tag.strip_prefix(prefix)?.parse::<u64>().ok());
        let Some(version) = number_after("secmpi=") else { return Ok(Found::Foreign(file.tree)) };
        ensure!(
            version <= VERSION,
            "it has format version {version}, and this secmpi reads up to version {VERSION}; upgrade secmpi"
        );
        let number = number_after("number=").with_context(|| format!("snapshot {id:.8} has no number"))?;
        ensure!(number <= MAX_NUMBER, "snapshot {id:.8} has the number {number}, which no volume can reach");
        let has_tag = |wanted| file.tags.iter().any(|tag| tag == wanted);
        let tree = |id| Tree { id, has_hard_links: true };
        Ok(Found::Ours(Box::new(Self {
            id,
            number,
            time: file.time,
            root: tree(file.tree),
            inputs: file.secmpi_inputs.map(tree),
            is_commit: has_tag(COMMIT_TAG),
            is_aside: has_tag(ASIDE_TAG),
            directory: file.secmpi_directory,
            versions: file.secmpi_versions.unwrap_or(Versions::of_whole_volume(number)),
            follows: file.parents.into_iter().collect(),
            name: file.label,
        })))
    }

    /// A volume's first snapshot. It has no ID until it is sealed.
    pub(crate) fn first(roots: Roots, name: &str) -> Self {
        Self {
            id: Id::default(),
            number: 1,
            time: Timestamp::now(),
            name: name.into(),
            root: roots.files,
            inputs: roots.inputs,
            directory: None,
            versions: Versions::default(),
            is_commit: false,
            is_aside: false,
            follows: BTreeSet::new(),
        }
    }

    /// The snapshot after this one. It has no ID until it is sealed.
    pub(crate) fn next(&self, roots: Roots, name: &str) -> Self {
        let mut next = Self::first(roots, name);
        next.come_after([self]);
        next
    }

    /// Makes this follow some more snapshots.
    pub(crate) fn come_after<'a>(&mut self, earlier: impl IntoIterator<Item = &'a Self>) {
        for earlier in earlier {
            self.number = self.number.max(earlier.number + 1);
            // A node's clock may be anything, and restic takes the latest by time.
            let just_after = earlier.time.checked_add(SignedDuration::from_millis(1)).unwrap_or(Timestamp::MAX);
            self.time = self.time.max(just_after);
            self.follows.insert(earlier.id);
        }
    }

    /// Returns its file, and takes that file's ID.
    pub(crate) fn seal(&mut self, repository: &Repository) -> Result<Bytes> {
        if self.directory.is_none() {
            self.versions = Versions::of_whole_volume(self.number);
        }
        let version = match self.directory {
            Some(_) => 3,
            None if self.is_commit || self.is_aside => 2,
            None => 1,
        };
        let mut tags = vec![format!("secmpi={version}"), format!("number={}", self.number)];
        tags.extend(self.is_commit.then(|| COMMIT_TAG.into()));
        tags.extend(self.is_aside.then(|| ASIDE_TAG.into()));
        let file = SnapshotFile {
            time: self.time,
            program_version: concat!("secmpi ", env!("CARGO_PKG_VERSION")).into(),
            parent: self.follows.first().copied(),
            parents: self.follows.iter().copied().collect(),
            tree: self.root.id,
            label: self.name.clone(),
            paths: vec!["/".into()],
            tags,
            secmpi_inputs: self.inputs.map(|tree| tree.id),
            secmpi_directory: self.directory.clone(),
            secmpi_versions: self.directory.as_ref().map(|_| self.versions.clone()),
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
