//! The snapshots of a job that writes only below one directory, while other jobs write below theirs.
//!
//! Each snapshot is the newest state that the job can see, with the job's own directory put in.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rayon::prelude::*;

use crate::blobs::Blobs;
use crate::chain::{Retention, remove_commits};
use crate::graft::{NewTrees, graft};
use crate::id::Id;
use crate::lock::{Holder, Lock};
use crate::newest::Newest;
use crate::objects::Class;
use crate::repository::Repository;
use crate::snapshot::{Found, Pin, Roots, Snapshot};
use crate::versions::Versions;

/// What a writer has stored last.
#[derive(Clone, Copy)]
struct Saved {
    snapshot: Id,
    /// As the job sees them, without the work that others have done since its start.
    roots: Roots,
    is_commit: bool,
}

pub(crate) struct DirectoryWriter {
    repository: Repository,
    name: String,
    directory: PathBuf,
    /// The store's snapshots when they were last listed, so that each is read only once.
    seen: BTreeMap<Id, Found>,
    saved: Option<Saved>,
    /// The newest snapshot that this writer has made or started from, and that nobody will replace.
    lasting: Option<Pin>,
    /// The highest number that it has seen or used, even in a write that failed: that may have arrived all the same.
    highest_number: u64,
    /// Its commits that may still be in the store.
    commits: Vec<Id>,
    is_aside: bool,
}

impl DirectoryWriter {
    pub fn new(repository: Repository, name: String, directory: PathBuf, start: &Newest) -> Self {
        let base = &start.base;
        let saved = Saved { snapshot: base.id, roots: base.roots(), is_commit: false };
        Self {
            repository,
            name,
            directory,
            seen: BTreeMap::new(),
            saved: start.is_settled().then_some(saved),
            lasting: (!base.is_commit_of_directory()).then(|| base.pin()),
            highest_number: start.number(),
            commits: Vec::new(),
            is_aside: false,
        }
    }

    /// The last snapshot, and the job's own view of it.
    pub fn last_saved(&self) -> Option<(Id, Roots)> {
        self.saved.map(|saved| (saved.snapshot, saved.roots))
    }

    /// The next call of [`Self::save`] then writes a snapshot in any case.
    pub fn forget_last_saved(&mut self) {
        self.saved = None;
    }

    pub fn is_aside(&self) -> bool {
        self.is_aside
    }

    /// Puts what was written into the store and its index, for this writer's next snapshot.
    pub fn flush(&self, blobs: &Blobs) -> Result<()> {
        blobs.flush(self.highest_number + 1, Some(&self.directory))
    }

    /// Joins the directory as `roots` have it to the newest state, unless that has been done. Returns the snapshot's ID.
    pub fn save(&mut self, blobs: &Blobs, lock: &Lock, roots: Roots, retention: Retention) -> Result<Id> {
        let is_commit = retention == Retention::UntilReplaced;
        if let Some(saved) = self.saved
            && saved.roots.are_same_as(&roots)
            && (is_commit || !saved.is_commit)
        {
            return Ok(saved.snapshot);
        }
        // Until the snapshot is written, nothing but the marker protects the work of others that goes into it.
        let (_marker, holders) = lock.keep_prune_out()?;
        let is_listed = holders.iter().any(|holder| holder.token == lock.holder().token);
        if !self.is_aside && !is_listed && !lock.stands()? {
            self.is_aside = true;
            // Others may build on the last commit now, so it must stay.
            self.commits.clear();
        }

        let newest = self.read_newest()?;
        blobs.read_new_index_files()?;
        let joined = graft(blobs, NewTrees::ToStore, newest.roots(blobs, NewTrees::ToStore)?, roots, &self.directory)?;
        self.highest_number = self.highest_number.max(newest.number());
        self.flush(blobs)?;

        self.highest_number += 1;
        let mut next = newest.base.next(joined, &self.name);
        next.come_after(newest.snapshots());
        next.number = self.highest_number;
        next.follows = self.parents(&newest);
        next.is_commit = is_commit;
        next.is_aside = self.is_aside;
        if !self.is_aside {
            next.versions = self.versions(&newest, &holders, lock.holder());
            next.directory = Some(self.directory.clone());
        }
        let file = next.seal(&self.repository)?;
        if is_commit {
            self.commits.push(next.id);
        }
        self.saved = None;
        self.repository.objects.add(Class::Snapshot, file)?;

        let snapshot = next.id;
        self.saved = Some(Saved { snapshot, roots, is_commit });
        if !is_commit {
            self.lasting = Some(next.pin());
        }
        self.seen.insert(snapshot, Found::Ours(Box::new(next)));
        remove_commits(&self.repository, &mut self.commits, snapshot);
        Ok(snapshot)
    }

    /// A snapshot that this misses, because it is being written or replaced, stays part of the newest state.
    fn read_newest(&mut self) -> Result<Newest> {
        let listed: BTreeSet<_> =
            self.repository.objects.list(Class::Snapshot)?.into_iter().map(|(id, _)| id).collect();
        self.seen.retain(|id, _| listed.contains(id));
        let unread = listed.into_par_iter().filter(|id| !self.seen.contains_key(id));
        let read = unread.map(|id| Ok((id, Snapshot::find(&self.repository, id)?))).collect::<Result<Vec<_>>>()?;
        self.seen.extend(read);
        let main_line = self.seen.values().filter_map(Found::ours).filter(|snapshot| !snapshot.is_aside);
        Newest::among(main_line).context("the store has no snapshot")
    }

    /// What the next snapshot follows. A commit will soon be gone, so its own parents are named in its place.
    fn parents(&self, newest: &Newest) -> BTreeSet<Id> {
        let mut parents = BTreeSet::from_iter(self.lasting.map(|pin| pin.snapshot));
        for snapshot in newest.snapshots() {
            if snapshot.is_commit_of_directory() {
                parents.extend(&snapshot.follows);
            } else {
                parents.insert(snapshot.id);
            }
        }
        let known_parents = parents.iter().filter_map(|id| self.seen.get(id)?.ours());
        let grandparents: BTreeSet<_> = known_parents.flat_map(|parent| parent.follows.iter().copied()).collect();
        &parents - &grandparents
    }

    /// The next snapshot's. `holders` were listed before the snapshots were.
    ///
    /// A job that had ended by then has all its work in `newest`, and one that began later numbers its snapshots above
    /// `lasting`. So only the jobs among `holders` can still add a snapshot below that number.
    fn versions(&self, newest: &Newest, holders: &[Holder], own: &Holder) -> Versions {
        let mut versions = newest.versions();
        let mut floor = self.lasting.map_or(0, |pin| pin.number);
        for holder in holders.iter().filter(|holder| holder.writes && holder.token != own.token) {
            let version = holder.directory.as_ref().map_or(0, |directory| versions.of(directory));
            floor = floor.min(version);
        }
        versions.raise_floor(floor);
        versions.directories.insert(self.directory.clone(), self.highest_number);
        versions
    }
}
