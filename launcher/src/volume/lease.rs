//! A job's hold on a volume. All but [`Lease::serve`] blocks.

use std::path::Path;

use anyhow::{Context, Result};
use secmpi_store::history::Snapshot;
use secmpi_store::{Access, Id, Location, Repository, Ticket, Writer};
use secmpi_wire::JobId;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use super::claim::{self, Claim, Purpose};
use super::known::Known;
use super::opened::Volume;

/// It holds no secret, and belongs in the job's record.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub volume: Id,
    pub location: Location,
    pub access: Access,
    /// The snapshot that the job starts from.
    pub before: Id,
    name: String,
    claim: Claim,
}

/// The newest snapshot, unless a running job may replace that before a node has read it.
fn starting_snapshot(volume: &Volume, access: Access) -> Result<Id> {
    let (history, newest) = volume.history()?;
    if access == Access::Write || !newest.is_commit {
        return Ok(newest.id);
    }
    let is_final = !claim::has_writer(&volume.repository)? && Snapshot::read(&volume.repository, newest.id).is_ok();
    Ok(history.newest_lasting().filter(|_| !is_final).map_or(newest.id, |lasting| lasting.id))
}

impl Lease {
    /// Checks the store against the pin, and refuses a second writer. Until it is released, the lock stands while this
    /// process lives or the file `record` exists.
    pub fn take(location: &Location, access: Access, job: JobId, record: &Path) -> Result<Self> {
        let known = Known::find(location)?;
        let take = || {
            let (volume, name) = (Volume::open(location, &known)?, format!("job {job:.8}"));
            let purpose = if access == Access::Write { Purpose::Write } else { Purpose::Read };
            let claim = Claim::take(&volume.repository, purpose, &name, Some(record))?;
            let before = starting_snapshot(&volume, access).inspect_err(|_| drop(claim.release(&volume.repository)))?;
            anyhow::Ok(Self { volume: volume.id, location: location.clone(), access, before, name, claim })
        };
        take().with_context(|| format!("volume {location}"))
    }

    fn with<T>(&self, work: impl FnOnce(Volume) -> Result<T>) -> Result<T> {
        let volume = Known::load(self.volume).and_then(|known| Volume::open(&self.location, &known));
        volume.and_then(work).with_context(|| format!("volume {}", self.location))
    }

    /// For an admitted node.
    pub fn ticket(&self) -> Result<Ticket> {
        let lock = self.claim.lock.filter(|_| self.access == Access::Write);
        self.with(|volume| Ok(volume.ticket(self.before, lock.map(|lock| Writer { lock, name: self.name.clone() }))))
    }

    /// Is the store to a node that cannot reach it, until the stream ends.
    pub async fn serve(&self, stream: impl AsyncRead + AsyncWrite) -> Result<()> {
        let repository = Repository::unchecked(self.location.address()?.objects()?, &Known::load(self.volume)?.key);
        let writer = (self.access == Access::Write).then(|| self.name.clone());
        Ok(secmpi_store::serve(stream, repository, writer).await?)
    }

    /// Pins a snapshot that a node has reported, once the store shows it.
    pub fn advance(&self, snapshot: Id) -> Result<()> {
        self.with(|volume| volume.pin(snapshot).map(drop))
    }

    /// Unlocks, and returns the snapshot that the job ended with. For a writer that is the newest, even if no node has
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
        if self.claim.stands(&volume.repository)? {
            volume.repository.remove_claims()?;
        }
        let (history, _) = volume.history()?;
        // If the lock was removed, others may have written since.
        let own = history.snapshots.iter().rfind(|snapshot| snapshot.name == self.name && !snapshot.is_aside);
        // Nothing will replace the job's last commit now, so that is pinned too.
        own.map_or(Ok(self.before), |last| volume.pin(last.id).map(|last| last.id))
    }
}
