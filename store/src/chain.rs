//! The snapshots that a writer of the whole volume makes, one after the other.

use anyhow::{Result, ensure};
use bytes::Bytes;

use crate::id::Id;
use crate::lock::Lock;
use crate::newest::Newest;
use crate::objects::Class;
use crate::repository::Repository;
use crate::snapshot::{Roots, Snapshot};

/// How long a snapshot stays in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    UntilPruned,
    /// It is a *commit*, which this writer's next snapshot replaces.
    UntilReplaced,
}

pub(crate) struct Chain {
    repository: Repository,
    /// The writer's.
    name: String,
    pub latest: Snapshot,
    /// The other snapshots of the state that the writer started from, until its first snapshot has joined them.
    unjoined: Vec<Snapshot>,
    /// The file of `latest`, until the store has confirmed it: a write that failed may have arrived all the same.
    unconfirmed: Option<Bytes>,
    /// The newest snapshot that this writer will not remove, or at first all those that it started from.
    lasting: Vec<Id>,
    /// This writer's commits that are still in the store.
    commits: Vec<Id>,
}

impl Chain {
    pub fn new(repository: Repository, name: String, start: Newest) -> Self {
        let lasting = start.snapshots().map(|snapshot| snapshot.id).collect();
        let Newest { base: latest, others: unjoined } = start;
        Self { repository, name, lasting, latest, unjoined, unconfirmed: None, commits: Vec::new() }
    }

    /// The next call of [`Self::extend`] then writes a snapshot in any case.
    pub fn require_another(&mut self) {
        self.unjoined.push(self.latest.clone());
    }

    pub fn next_number(&self) -> u64 {
        self.unjoined.iter().map(|snapshot| snapshot.number).fold(self.latest.number, u64::max) + 1
    }

    /// Writes a snapshot of `roots`, unless the latest will do, and returns its ID. Its data must be in the store.
    pub fn extend(&mut self, lock: &Lock, roots: Roots, retention: Retention) -> Result<Id> {
        let is_commit = retention == Retention::UntilReplaced;
        let is_aside = self.latest.is_aside || !lock.stands()?;
        if is_aside && !self.latest.is_aside {
            let name = &self.name;
            ensure!(lock.holder().is_writing_job, "{name} has lost its lock on the volume, and may write no snapshot");
            // Others may build on the last commit now, so it must stay.
            self.commits.clear();
            self.lasting = vec![self.latest.id];
        } else {
            self.confirm()?;
        }

        let lasts_long_enough = is_commit || self.lasting.contains(&self.latest.id);
        let is_unchanged = self.latest.roots().are_same_as(&roots) && self.unjoined.is_empty();
        if is_unchanged && self.unconfirmed.is_none() && lasts_long_enough {
            return Ok(self.latest.id);
        }
        let mut next = Snapshot { is_commit, is_aside, ..self.latest.next(roots, &self.name) };
        next.follows.extend(&self.lasting);
        next.come_after(&self.unjoined);
        self.unconfirmed = Some(next.seal(&self.repository)?);
        self.unjoined.clear();
        if is_commit {
            self.commits.push(next.id);
        } else {
            self.lasting = vec![next.id];
        }
        self.latest = next;
        self.confirm()?;
        Ok(self.latest.id)
    }

    /// Sends the latest snapshot if need be, and then removes the commits that it replaces.
    fn confirm(&mut self) -> Result<()> {
        if let Some(file) = &self.unconfirmed {
            self.repository.objects.add(Class::Snapshot, file.clone())?;
            self.unconfirmed = None;
        }
        remove_commits(&self.repository, &mut self.commits, self.latest.id);
        Ok(())
    }
}

/// Removes a writer's commits from the store and from the list, except for its `latest` snapshot.
pub(crate) fn remove_commits(repository: &Repository, commits: &mut Vec<Id>, latest: Id) {
    commits.retain(|&commit| {
        if commit == latest {
            return true;
        }
        // Readers pass over one that stays, and the next snapshot or `prune` removes it.
        let removed = repository.objects.remove(Class::Snapshot.name(commit));
        removed.inspect_err(|error| tracing::warn!("{error:#}")).is_err()
    });
}
