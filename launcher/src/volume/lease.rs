//! A job's hold on a volume. All but [`Lease::serve`] blocks.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use secmpi_stage::File;
use secmpi_store::history::{Newest, Snapshot};
use secmpi_store::lock::{Lock, Start};
use secmpi_store::{Access, Id, Location, Repository, Roots, Ticket, Writer};
use secmpi_wire::JobId;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use super::claim::{self, Claim, Purpose};
use super::known::Known;
use super::merge::{Input, Merge};
use super::opened::Volume;
use super::stage::Staging;
use crate::console::note;

/// How often a job that has ended joins the newest snapshots, if other jobs store theirs at the same moment.
const MAX_JOINS: usize = 3;

/// It holds no secret, and belongs in the job's record.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub volume: Id,
    pub location: Location,
    pub access: Access,
    /// The job writes only below this.
    #[serde(default)]
    directory: Option<PathBuf>,
    /// The snapshot that the job starts from.
    pub before: Id,
    /// A reader cannot join snapshots that were stored at the same moment, so its nodes read these besides.
    #[serde(default)]
    also_before: Vec<Id>,
    name: String,
    claim: Claim,
}

/// What a job needs to begin.
pub(crate) struct Prepared {
    /// For an admitted node.
    pub ticket: Ticket,
    pub staged_in: Vec<File>,
}

/// The newest state, unless a running job may replace that before a node has read it.
fn readers_start(volume: &Volume) -> Result<Newest> {
    let has_writer = claim::has_writer(&volume.repository)?;
    let (history, newest) = volume.history()?;
    let may_go = |snapshot: &Snapshot| {
        // A job may have begun since the locks were listed.
        snapshot.is_commit && (has_writer || claim::has_writer(&volume.repository).unwrap_or(true))
    };
    let is_final = !newest.snapshots().any(may_go);
    Ok(history.newest_lasting().filter(|_| !is_final).unwrap_or(newest))
}

impl Lease {
    /// Checks the store against the pin, and fails with [`claim::Locked`] if another writer is in the way. Until it is
    /// released, the lock stands while this process lives or the file `record` exists.
    pub fn take(
        location: &Location,
        access: Access,
        directory: Option<&Path>,
        job: JobId,
        record: &Path,
    ) -> Result<Self> {
        let known = Known::find(location)?;
        let take = || {
            let volume = Volume::open(location, &known)?;
            let name = format!("job {job:.8}");
            let purpose = match (access, directory) {
                (Access::Read, _) => Purpose::Read,
                (Access::Write, None) => Purpose::Write,
                (Access::Write, Some(directory)) => Purpose::WriteBelow(directory),
            };
            let claim = Claim::take(&volume.repository, purpose, &name, Some(record))?;
            let mut lease = Self {
                volume: volume.id,
                location: location.clone(),
                access,
                directory: directory.map(Path::to_owned),
                before: Id::default(),
                also_before: Vec::new(),
                name,
                claim,
            };
            lease.choose_start(&volume).inspect_err(|_| drop(lease.claim.release(&volume.repository)))?;
            anyhow::Ok(lease)
        };
        take().with_context(|| format!("volume {location}"))
    }

    fn choose_start(&mut self, volume: &Volume) -> Result<()> {
        if self.access == Access::Read {
            let Newest { base, others } = readers_start(volume)?;
            self.before = base.id;
            self.also_before = others.iter().map(|snapshot| snapshot.id).collect();
            return Ok(());
        }
        let (_, newest) = volume.history()?;
        self.before = if newest.is_settled() { newest.base.id } else { self.join(volume, newest)? };
        Ok(())
    }

    /// Writes and pins one lasting snapshot of all that is in `newest`.
    fn join(&self, volume: &Volume, newest: Newest) -> Result<Id> {
        let store = volume.store(newest, Some(self.writer(volume)?))?;
        Ok(volume.pin(store.settle()?)?.id)
    }

    fn writer(&self, volume: &Volume) -> Result<Writer> {
        let lock = self.claim.find(&volume.repository)?.context("the job's lock on the volume has been removed")?;
        Ok(Writer { lock, name: self.name.clone() })
    }

    fn with<T>(&self, work: impl FnOnce(Volume) -> Result<T>) -> Result<T> {
        let volume = Known::load(self.volume).and_then(|known| Volume::open(&self.location, &known));
        volume.and_then(work).with_context(|| format!("volume {}", self.location))
    }

    /// Stores what is staged in. That becomes part of the volume only with the job's first snapshot.
    pub fn prepare(&self, staging: &Staging) -> Result<Prepared> {
        self.with(|volume| {
            let mut ticket = volume.ticket(self.before);
            if self.access == Access::Read {
                ticket.other_snapshots = self.also_before.clone();
                ticket.readers_lock = self.claim.lock;
                return Ok(Prepared { ticket, staged_in: Vec::new() });
            }
            let mut writer = self.writer(&volume)?;
            let mut staged_in = Vec::new();
            if !staging.entries.is_empty() || self.directory.is_some() {
                let (roots, files) = self.stage(&volume, &writer, staging)?;
                ticket.staged = Some(roots);
                staged_in = files;
                let start = Start { snapshot: self.before, tree: roots.files.id };
                writer.lock = Lock::adopt(&volume.repository, self.writer(&volume)?.lock)?.record_start(start)?;
            }
            ticket.writer = Some(writer);
            Ok(Prepared { ticket, staged_in })
        })
    }

    fn stage(&self, volume: &Volume, writer: &Writer, staging: &Staging) -> Result<(Roots, Vec<File>)> {
        let start = Snapshot::read(&volume.repository, self.before)?;
        let store = volume.store(start.into(), Some(writer.clone()))?;
        volume.while_refreshing(writer.lock, || {
            let (mut roots, files) = staging.merge_into(&store, volume.roots_with_inputs(&store)?)?;
            if let Some(directory) = &self.directory {
                roots = Merge::new(&store, false).apply(roots, Input::directory_on_the_way().at(directory))?;
            }
            store.flush()?;
            Ok((roots, files))
        })
    }

    /// Is the store to a node that cannot reach it, and renews a node's credentials, until the stream ends.
    pub async fn serve(&self, stream: impl AsyncRead + AsyncWrite) -> Result<()> {
        let repository = Repository::unchecked(self.location.address()?.objects()?, &Known::load(self.volume)?.key);
        Ok(secmpi_store::serve(stream, self.location.clone(), repository, self.name.clone(), self.access).await?)
    }

    /// Pins a snapshot that a node has reported, once the store shows it.
    pub fn advance(&self, snapshot: Id) -> Result<()> {
        self.with(|volume| volume.pin(snapshot).map(drop))
    }

    /// Unlocks, and returns the snapshot that the job ended with. For a writer that is its last, even if no node has
    /// reported it, and it is pinned. This may be repeated.
    pub fn release(&self) -> Result<Id> {
        self.with(|volume| {
            let after = match self.access {
                Access::Read => Ok(self.before),
                Access::Write => self.finish_writing(&volume),
            };
            self.claim.release(&volume.repository).and(after)
        })
    }

    fn finish_writing(&self, volume: &Volume) -> Result<Id> {
        let has_lock = self.claim.find(&volume.repository)?.is_some();
        if has_lock && self.directory.is_none() {
            volume.repository.remove_claims()?;
        }
        if has_lock
            && self.directory.is_some()
            && let Err(error) = self.settle(volume)
        {
            note(format_args!(
                "warning: the job's work is stored, but could not be merged with that of the other jobs, which is \
                 left to the next job: {error:#}"
            ));
        }
        let (history, _) = volume.history()?;
        // If the lock was removed, others may have written since.
        let own = history.snapshots.iter().rfind(|snapshot| snapshot.name == self.name && !snapshot.is_aside);
        // Nothing will replace the job's last commit now, so that is pinned too.
        own.map_or(Ok(self.before), |last| volume.pin(last.id).map(|last| last.id))
    }

    /// Leaves one lasting snapshot with the work of all jobs, since restic cannot put several together.
    fn settle(&self, volume: &Volume) -> Result<()> {
        for _ in 0..MAX_JOINS {
            let (history, newest) = volume.history()?;
            let own_last = history.snapshots.iter().rfind(|snapshot| snapshot.name == self.name);
            let has_ended_with_commit = own_last.is_some_and(|last| last.is_commit);
            if newest.others.is_empty() && !has_ended_with_commit {
                break;
            }
            // Jobs that join at the same moment would have to do so again.
            std::thread::sleep(claim::random_pause() / 10);
            self.join(volume, newest)?;
        }
        Ok(())
    }
}
