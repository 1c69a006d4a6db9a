//! Removing snapshots, and the data that no other needs. Whatever needs no room comes first, as the store may be full.

mod plan;
mod repack;

use std::collections::HashSet;

use anyhow::{Context, Result};

use self::plan::{Plan, Trees};
use self::repack::repack;
use crate::history::History;
use crate::id::Id;
use crate::index;
use crate::lock::Holder;
use crate::objects::{Class, Name, is_full};
use crate::pack::Listing;
use crate::repository::Repository;
use crate::snapshot::Snapshot;

pub struct Prune<'a> {
    pub repository: &'a Repository,
    pub history: &'a History,
    /// The snapshots to remove.
    pub forget: &'a [Snapshot],
    /// The jobs that are writing the volume. If there are any, only whole packs are removed.
    pub jobs: &'a [Holder],
}

impl Prune<'_> {
    fn plan(&self) -> Result<Plan> {
        let forgotten: HashSet<Id> = self.forget.iter().map(|snapshot| snapshot.id).collect();
        let kept = || self.history.snapshots.iter().filter(|snapshot| !forgotten.contains(&snapshot.id));
        let mut trees = Trees {
            files: kept().map(|snapshot| snapshot.root.id).collect(),
            inputs: kept().filter_map(|snapshot| Some(snapshot.inputs?.id)).collect(),
        };
        trees.files.extend(&self.history.foreign_roots);
        trees.files.extend(self.jobs.iter().filter_map(|job| Some(job.start?.tree)));
        if self.jobs.is_empty() {
            return Plan::alone(self.repository, trees);
        }

        // A job may still need what it has written since its last snapshot began.
        let versions = self.history.unchecked_newest().context("the store has no snapshot")?.versions();
        let is_recent_work_of = |job: &Holder, listing: &Listing| {
            let last_snapshot = job.directory.as_ref().map_or(versions.floor, |directory| versions.of(directory));
            listing.directory == job.directory && listing.snapshot_number >= last_snapshot
        };
        Plan::beside_jobs(self.repository, trees, |listing| self.jobs.iter().any(|job| is_recent_work_of(job, listing)))
    }

    /// Every file that is to go without being replaced, in an order in which no snapshot outlasts its data.
    fn needless_files(&self, plan: &Plan) -> Result<Vec<Name>> {
        let mut files = Vec::new();
        if self.jobs.is_empty() {
            for class in [Class::Temporary, Class::Claim] {
                files.extend(self.repository.objects.list(class)?.into_iter().map(|(id, _)| class.name(id)));
            }
        }
        let snapshots = self.history.replaced.iter().chain(self.forget);
        files.extend(snapshots.map(|snapshot| Class::Snapshot.name(snapshot.id)));
        files.extend(plan.remove.iter().map(|&(id, _)| Class::Pack.name(id)));
        Ok(files)
    }

    /// For a store that has no room even for a lock: removes one needless file after another until `try_lock` gives one.
    ///
    /// That is safe without the lock, since a writer that came meanwhile would have found no room for its own.
    pub fn make_room<L>(&self, mut try_lock: impl FnMut() -> Result<L>) -> Result<L> {
        let plan = self.plan()?;
        for file in self.needless_files(&plan)? {
            self.repository.objects.remove(file)?;
            match try_lock() {
                Err(error) if is_full(&error) => {}
                outcome => return outcome,
            }
        }
        try_lock().context("nothing more can be removed: keep fewer snapshots with --keep, or give the store more room")
    }

    /// Returns why any pack could not be read, and so was left as it is. The caller holds an exclusive lock.
    pub fn run(&self) -> Result<Vec<String>> {
        let repository = self.repository;
        let mut plan = self.plan()?;
        let is_recorded = match self.history.record_lineage(repository, self.forget) {
            Err(error) if is_full(&error) => false,
            outcome => outcome.map(|()| true)?,
        };
        for file in self.needless_files(&plan)? {
            repository.objects.remove(file)?;
        }
        if !is_recorded {
            self.history.record_lineage(repository, self.forget)?;
        }

        let freed = plan.remove.iter().map(|(_, size)| size).sum();
        let repacked = repack(repository, &mut plan, freed);
        let reindexed = self.replace_index(plan);
        let unreadable = repacked.context("whole packs were removed, but others still hold data that is not needed")?;
        reindexed.map(|()| unreadable)
    }

    /// Lists the packs that are left in as few files as possible.
    fn replace_index(&self, plan: Plan) -> Result<()> {
        let mut listings = plan.keep;
        listings.extend(plan.repack.into_iter().map(|pack| pack.listing));
        index::write_all(self.repository, &listings)?;
        plan.index_files.into_iter().try_for_each(|id| self.repository.objects.remove(Class::Index.name(id)))
    }
}
