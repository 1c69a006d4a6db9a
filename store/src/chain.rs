//! The snapshots that one writer makes, one after the other.

use anyhow::{Result, ensure};
use bytes::Bytes;

use crate::entry::Tree;
use crate::id::Id;
use crate::lock::Lock;
use crate::objects::Class;
use crate::repository::Repository;
use crate::snapshot::Snapshot;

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
    /// The file of `latest`, until the store has confirmed it: a write that failed may have arrived all the same.
    unconfirmed: Option<Bytes>,
    /// The newest snapshot that this writer will not remove.
    lasting: Id,
    /// This writer's commits that are still in the store.
    commits: Vec<Id>,
}

impl Chain {
    pub fn new(repository: Repository, name: String, start: Snapshot) -> Self {
        Self { repository, name, lasting: start.id, latest: start, unconfirmed: None, commits: Vec::new() }
    }

    /// Writes a snapshot of `root`, unless the latest will do, and returns its ID. Its data must be in the store.
    pub fn extend(&mut self, lock: &Lock, root: Tree, retention: Retention) -> Result<Id> {
        let is_commit = retention == Retention::UntilReplaced;
        let is_aside = self.latest.is_aside || !lock.stands()?;
        if is_aside && !self.latest.is_aside {
            let name = &self.name;
            ensure!(lock.holder().is_writing_job, "{name} has lost its lock on the volume, and may write no snapshot");
            // Others may build on the last commit now, so it must stay.
            self.commits.clear();
            self.lasting = self.latest.id;
        } else {
            self.confirm()?;
        }

        let lasts_long_enough = is_commit || self.latest.id == self.lasting;
        if self.latest.root.id == root.id && self.unconfirmed.is_none() && lasts_long_enough {
            return Ok(self.latest.id);
        }
        let mut next = Snapshot { is_commit, is_aside, ..self.latest.next(root, &self.name) };
        next.follows.insert(self.lasting);
        self.unconfirmed = Some(next.seal(&self.repository)?);
        if is_commit {
            self.commits.push(next.id);
        } else {
            self.lasting = next.id;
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
        self.commits.retain(|&commit| {
            if commit == self.latest.id {
                return true;
            }
            // Readers pass over one that stays, and the next snapshot or `prune` removes it.
            let removed = self.repository.objects.remove(Class::Snapshot.name(commit));
            removed.inspect_err(|error| tracing::warn!("{error:#}")).is_err()
        });
        Ok(())
    }
}
