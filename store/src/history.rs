//! A volume's snapshots. Each names those that it follows, so the newest can be traced back to the owner's pin.
//!
//! Only a holder of the key can make a snapshot, and so whatever descends from the pin is accepted: a colleague's work,
//! or what a job wrote while its owner was away. When `prune` removes snapshots, it keeps what each followed in a file
//! of the store's `lineage/`, so that an old pin can still be traced.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail};
use rayon::prelude::*;

use crate::id::Id;
use crate::lock::Holder;
pub use crate::newest::Newest;
use crate::objects::Class;
use crate::repository::Repository;
use crate::snapshot::{Found, Roots};
pub use crate::snapshot::{Pin, Snapshot};

/// How often the snapshots are listed again because a job has replaced its commit meanwhile.
const MAX_ROUNDS: usize = 10;

/// Snapshots, each with those that it follows.
type Lineage = BTreeMap<Id, BTreeSet<Id>>;

/// The snapshots in a store.
pub struct History {
    /// Oldest first.
    pub snapshots: Vec<Snapshot>,
    /// Commits that their job has replaced, but not removed.
    pub(crate) replaced: Vec<Snapshot>,
    /// The trees of the snapshots that restic itself made.
    pub(crate) foreign_roots: Vec<Id>,
    /// Of the snapshots that `prune` has removed.
    lineage: Lineage,
    lineage_files: Vec<Id>,
}

/// Reads every snapshot. A listed one that is gone was a commit, whose successor the list may lack.
fn read_snapshots(repository: &Repository, pins: &[Pin]) -> Result<Vec<Found>> {
    let pinned: BTreeSet<_> = pins.iter().map(|pin| pin.snapshot).collect();
    let mut found = BTreeMap::new();
    for _ in 0..MAX_ROUNDS {
        let listed = repository.objects.list(Class::Snapshot)?.into_iter().map(|(id, _)| id);
        // A network file system may list a new file later than it can open it.
        let unread: BTreeSet<_> = listed.chain(pinned.iter().copied()).filter(|id| !found.contains_key(id)).collect();
        let read = unread.into_par_iter().map(|id| Ok((id, Snapshot::find(repository, id)?)));
        let read = read.collect::<Result<Vec<_>>>()?;
        let has_any_gone = read.iter().any(|(id, found)| matches!(found, Found::Nothing) && !pinned.contains(id));
        found.extend(read);
        if !has_any_gone {
            break;
        }
    }
    Ok(found.into_values().collect())
}

impl History {
    pub fn read(repository: &Repository, pins: &[Pin]) -> Result<Self> {
        let mut ours = Vec::new();
        let mut foreign_roots = Vec::new();
        for found in read_snapshots(repository, pins)? {
            match found {
                Found::Ours(snapshot) => ours.push(*snapshot),
                Found::Foreign(root) => foreign_roots.push(root),
                Found::Nothing => {}
            }
        }
        ours.sort_by_key(|snapshot| (snapshot.number, snapshot.time));
        let is_replaced = |commit: &Snapshot| commit.is_commit && ours.iter().any(|other| other.replaces(commit));
        let (replaced, snapshots) = ours.iter().cloned().partition(is_replaced);

        let lineage_files: Vec<_> = repository.objects.list(Class::Lineage)?.into_iter().map(|(id, _)| id).collect();
        let mut lineage = Lineage::new();
        for &id in &lineage_files {
            // Only an old pin needs a damaged one, and that is then refused. `check` names the file.
            match repository.find::<Lineage>(Class::Lineage.name(id)) {
                Ok(part) => lineage.extend(part.unwrap_or_default()),
                Err(error) => tracing::warn!("{error:#}"),
            }
        }
        Ok(Self { snapshots, replaced, foreign_roots, lineage, lineage_files })
    }

    /// The snapshots that were not set aside, oldest first.
    fn main_line(&self) -> impl DoubleEndedIterator<Item = &Snapshot> {
        self.snapshots.iter().filter(|snapshot| !snapshot.is_aside)
    }

    /// The IDs of the snapshots in `state`, and of all that they follow.
    pub fn ancestors(&self, state: &Newest) -> BTreeSet<Id> {
        let present: BTreeMap<_, _> = self.snapshots.iter().map(|snapshot| (snapshot.id, &snapshot.follows)).collect();
        let mut ancestors = BTreeSet::new();
        let mut pending: Vec<_> = state.snapshots().map(|snapshot| snapshot.id).collect();
        while let Some(id) = pending.pop() {
            if ancestors.insert(id) {
                pending.extend(present.get(&id).copied().or(self.lineage.get(&id)).into_iter().flatten());
            }
        }
        ancestors
    }

    /// The newest state, if it has or follows every pin, and no snapshot since then is left out.
    pub fn newest(&self, pins: &[Pin]) -> Result<Newest> {
        let highest = pins.iter().max_by_key(|pin| pin.number).context("the volume has no pin")?;
        let Some(newest) = self.unchecked_newest().filter(|newest| newest.number() >= highest.number) else {
            let file = Class::Snapshot.name(highest.snapshot);
            bail!("the store has been rolled back: snapshot {} is gone (the store's file {file})", highest.number)
        };
        let ancestors = self.ancestors(&newest);
        let is_needed = |snapshot: &&Snapshot| snapshot.number >= highest.number && !snapshot.is_commit_of_directory();
        let since_pins = self.main_line().filter(is_needed).map(|snapshot| snapshot.id);
        match pins.iter().map(|pin| pin.snapshot).chain(since_pins).find(|id| !ancestors.contains(id)) {
            None => Ok(newest),
            Some(left_out) => bail!(
                "the newest snapshot, {:.8}, does not follow from {left_out:.8}: the store was rolled back and then \
                 written, or has lost a snapshot between them",
                newest.base.id
            ),
        }
    }

    pub(crate) fn unchecked_newest(&self) -> Option<Newest> {
        Newest::among(self.main_line())
    }

    /// The snapshots that no running job will remove, oldest first.
    fn lasting(&self) -> impl DoubleEndedIterator<Item = &Snapshot> {
        let last_commit = self.main_line().next_back().filter(|last| last.is_commit).map(|last| last.id);
        self.main_line().filter(move |snapshot| !snapshot.is_commit_of_directory() && Some(snapshot.id) != last_commit)
    }

    /// The newest state without the commits that running jobs may remove.
    pub fn newest_lasting(&self) -> Option<Newest> {
        Newest::among(self.lasting())
    }

    /// The one snapshot whose ID begins with `prefix`.
    pub fn find(&self, prefix: &str) -> Result<&Snapshot> {
        let has_prefix = |snapshot: &&Snapshot| snapshot.id.to_string().starts_with(prefix);
        let matches: Vec<_> = self.snapshots.iter().filter(has_prefix).collect();
        match matches[..] {
            [snapshot] if !prefix.is_empty() => Ok(snapshot),
            [] | [_] => bail!("there is no snapshot {prefix:?}; `secmpi volume snapshots` lists them"),
            _ => bail!("{prefix:?} could be any of {} snapshots: give more of its ID", matches.len()),
        }
    }

    /// Writes a snapshot of `roots` that follows `pins` and every snapshot that the store has or names, so that whoever
    /// has pinned one can go on. The caller holds the lock.
    pub fn conclude(&self, repository: &Repository, pins: &[Pin], roots: Roots, name: &str) -> Result<Snapshot> {
        let last = self.snapshots.last().context("the store has no snapshot")?;
        let mut next = last.next(roots, name);
        for pin in pins {
            next.number = next.number.max(pin.number + 1);
            next.follows.insert(pin.snapshot);
        }
        for snapshot in &self.snapshots {
            next.follows.insert(snapshot.id);
            next.follows.extend(&snapshot.follows);
        }
        next.write(repository)
    }

    /// The snapshots that go if the newest `keep` stay. So do the newest commits, work that was set aside since the
    /// oldest that stays, and the snapshots that the running `jobs` rely on.
    pub fn older_than_newest(&self, keep: NonZeroUsize, jobs: &[Holder]) -> Vec<Snapshot> {
        let Some(oldest_kept) = self.lasting().rev().take(keep.get()).last() else { return Vec::new() };
        let mut needed = BTreeSet::new();
        for state in [self.unchecked_newest(), self.newest_lasting()].iter().flatten() {
            needed.extend(state.snapshots().map(|snapshot| snapshot.id));
        }
        for job in jobs {
            needed.extend(job.start.map(|start| start.snapshot));
            // Its owner may have yet to pin this one.
            let last = self.lasting().rfind(|snapshot| Some(&snapshot.name) == job.name.as_ref());
            needed.extend(last.map(|snapshot| snapshot.id));
        }
        let is_older = |snapshot: &&Snapshot| match snapshot.is_aside {
            true => snapshot.time < oldest_kept.time,
            false => snapshot.number < oldest_kept.number,
        };
        self.snapshots.iter().filter(is_older).filter(|snapshot| !needed.contains(&snapshot.id)).cloned().collect()
    }

    /// Notes in the store what `removed` followed, in one file with what earlier ones did.
    pub(crate) fn record_lineage(&self, repository: &Repository, removed: &[Snapshot]) -> Result<()> {
        if removed.is_empty() && self.lineage_files.is_empty() {
            return Ok(());
        }
        let mut lineage = self.lineage.clone();
        lineage.extend(removed.iter().map(|snapshot| (snapshot.id, snapshot.follows.clone())));
        repository.add(Class::Lineage, &lineage)?;
        self.lineage_files.iter().try_for_each(|&id| repository.objects.remove(Class::Lineage.name(id)))
    }
}
