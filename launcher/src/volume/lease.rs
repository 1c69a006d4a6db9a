//! A job's hold on a volume. All but [`Lease::serve`] blocks.

use std::path::Path;

use anyhow::{Context, Result};
use secmpi_store::{Access, Id, Location, Ticket, Writer};
use secmpi_wire::JobId;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use super::claim::{Claim, Purpose};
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

impl Lease {
    /// Checks the store against the pin, and refuses a second writer. Until it is released, the lock stands while this
    /// process lives or the file `record` exists.
    pub fn take(location: &Location, access: Access, job: JobId, record: &Path) -> Result<Self> {
        let known = Known::find(location)?;
        let take = || {
            let (volume, name) = (Volume::open(location, &known)?, format!("job {job:.8}"));
            let purpose = if access == Access::Write { Purpose::Write } else { Purpose::Read };
            let claim = Claim::take(&volume.repository, purpose, &name, Some(record))?;
            let (_, newest) = volume.history().inspect_err(|_| drop(claim.release(&volume.repository)))?;
            anyhow::Ok(Self { volume: volume.id, location: location.clone(), access, before: newest.id, name, claim })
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
        Ok(secmpi_store::serve(stream, self.location.address()?.objects()?, self.access).await?)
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
                Access::Write => volume.history().map(|(history, _)| {
                    // If the lock was removed, others may have written since.
                    history.0.iter().rfind(|snapshot| snapshot.name == self.name).map_or(self.before, |last| last.id)
                }),
            };
            self.claim.release(&volume.repository).and(after)
        })
    }
}
