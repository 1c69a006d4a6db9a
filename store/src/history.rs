//! A volume's snapshots. Each names those that it follows, so the newest can be traced back to the owner's pin.
//!
//! Only a holder of the key can make a snapshot, and so whatever descends from the pin is accepted: a colleague's work,
//! or what a job wrote while its owner was away. Snapshots that restic itself made are no part of the volume.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use rayon::prelude::*;
use rustic_core::jiff::tz::TimeZone;
use rustic_core::jiff::{SignedDuration, Timestamp};
use rustic_core::repofile::SnapshotFile;
use serde::{Deserialize, Serialize};

use crate::entry::Tree;
use crate::id::Id;
use crate::objects::{Class, missing};
use crate::repository::Repository;

/// The version of what secmpi adds to restic's format. Each snapshot has it in the tag `secmpi=`.
const VERSION: u64 = 1;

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
    /// The one before it, and any others that it makes good for.
    follows: BTreeSet<Id>,
}

impl Snapshot {
    pub fn pin(&self) -> Pin {
        Pin { snapshot: self.id, number: self.number }
    }

    pub fn read(repository: &Repository, id: Id) -> Result<Self> {
        Self::find(repository, id)?.with_context(|| missing(Class::Snapshot.name(id)))
    }

    fn find(repository: &Repository, id: Id) -> Result<Option<Self>> {
        let Some(file) = repository.find::<SnapshotFile>(Class::Snapshot.name(id))? else { return Ok(None) };
        let tag = |name| file.tags.iter().find_map(|tag| tag.strip_prefix(name)?.parse::<u64>().ok());
        let Some(version) = tag("secmpi=") else { return Ok(None) };
        ensure!(
            version <= VERSION,
            "it has format version {version}, and this secmpi reads up to version {VERSION}; upgrade secmpi"
        );
        Ok(Some(Self {
            id,
            number: tag("number=").with_context(|| format!("snapshot {id:.8} has no number"))?,
            time: file.time.timestamp(),
            root: Tree { id: (*file.tree).into(), has_hard_links: true },
            follows: file.parents.iter().map(|parent| (**parent).into()).collect(),
            name: file.label,
        }))
    }

    /// What comes before a volume's first snapshot.
    pub(crate) fn origin(root: Tree) -> Self {
        Self {
            id: Id::default(),
            number: 0,
            time: Timestamp::UNIX_EPOCH,
            name: String::new(),
            root,
            follows: [].into(),
        }
    }

    /// The snapshot that follows this one and `others`, and its file.
    pub(crate) fn next(&self, repository: &Repository, root: Tree, name: &str, others: &[Id]) -> Result<(Self, Bytes)> {
        let parent = (self.number > 0).then_some(self.id);
        let follows: BTreeSet<Id> = others.iter().copied().chain(parent).collect();
        // A node's clock may be anything, and restic takes the latest by time.
        let (number, time) = (self.number + 1, Timestamp::now().max(self.time + SignedDuration::from_millis(1)));
        let file = SnapshotFile {
            time: time.to_zoned(TimeZone::UTC),
            program_version: concat!("secmpi ", env!("CARGO_PKG_VERSION")).into(),
            parent: parent.map(Id::rustic),
            parents: follows.iter().map(|id| id.rustic()).collect(),
            tree: root.id.rustic(),
            label: name.into(),
            paths: "/".parse()?,
            tags: format!("secmpi={VERSION},number={number}").parse()?,
            ..SnapshotFile::default()
        };
        let sealed = repository.seal(&file)?;
        Ok((Self { id: Id::of(&sealed), number, time, name: name.into(), root, follows }, sealed))
    }
}

/// The snapshots in a store, oldest first.
pub struct History(pub Vec<Snapshot>);

impl History {
    pub fn read(repository: &Repository, pin: Pin) -> Result<Self> {
        // A network file system may list a new file later than it can open it.
        let listed = repository.objects.list(Class::Snapshot)?.into_iter().map(|(id, _)| id);
        let ids: BTreeSet<_> = listed.chain([pin.snapshot]).collect();
        let found = ids.into_par_iter().filter_map(|id| Snapshot::find(repository, id).transpose());
        let mut snapshots = found.collect::<Result<Vec<_>>>()?;
        snapshots.sort_by_key(|snapshot| (snapshot.number, snapshot.time));
        Ok(Self(snapshots))
    }

    /// The newest snapshot, if it is `pin` or follows it, and no other since then is left aside.
    pub fn newest(&self, pin: Pin) -> Result<&Snapshot> {
        let (id, number) = (pin.snapshot, pin.number);
        let Some(newest) = self.0.last().filter(|newest| newest.number >= number) else {
            bail!("the store has been rolled back: snapshot {number} is gone, the file {}", Class::Snapshot.name(id))
        };
        let by_id: HashMap<_, _> = self.0.iter().map(|snapshot| (snapshot.id, snapshot)).collect();
        let (mut line, mut next) = (BTreeSet::new(), vec![newest.id]);
        while let Some(id) = next.pop() {
            if line.insert(id) {
                next.extend(by_id.get(&id).into_iter().flat_map(|snapshot| &snapshot.follows));
            }
        }
        let since = self.0.iter().filter(|snapshot| snapshot.number >= number).map(|snapshot| snapshot.id);
        match [id].into_iter().chain(since).find(|id| !line.contains(id)) {
            None => Ok(newest),
            Some(aside) => bail!(
                "the newest snapshot, {:.8}, does not follow from {aside:.8}: the store was rolled back and then \
                 written, or has lost a snapshot between them",
                newest.id
            ),
        }
    }

    /// The one snapshot whose ID begins with `prefix`.
    pub fn find(&self, prefix: &str) -> Result<&Snapshot> {
        let matches: Vec<_> = self.0.iter().filter(|snapshot| snapshot.id.to_string().starts_with(prefix)).collect();
        match matches[..] {
            [snapshot] if !prefix.is_empty() => Ok(snapshot),
            [] | [_] => bail!("there is no snapshot {prefix:?}; `secmpi volume snapshots` lists them"),
            _ => bail!("{prefix:?} could be any of {} snapshots: give more of its ID", matches.len()),
        }
    }

    /// Writes a snapshot of `root` that follows `pin` and every snapshot that the store has or names, so that any of
    /// those may be removed, and whoever has pinned one can still go on. The caller holds the lock.
    pub fn conclude(&self, repository: &Repository, pin: Pin, root: Tree, name: &str) -> Result<Snapshot> {
        let named = self.0.iter().flat_map(|snapshot| snapshot.follows.iter().copied().chain([snapshot.id]));
        let others: Vec<_> = named.chain([pin.snapshot]).collect();
        let last = self.0.last().context("the store has no snapshot")?;
        let last = Snapshot { number: last.number.max(pin.number), ..last.clone() };
        let (snapshot, file) = last.next(repository, root, name, &others)?;
        repository.objects.add(Class::Snapshot, file).map(|_| snapshot)
    }
}
