//! `secmpi volume prune`.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use secmpi_store::history::{History, Snapshot};
use secmpi_store::{Prune, is_full, upkeep};

use super::claim::{self, Claim, Purpose};
use super::opened::Volume;
use crate::console::{counted, note};

fn to_forget(history: &History, keep: Option<NonZeroUsize>) -> Vec<Snapshot> {
    keep.map(|keep| history.older_than_newest(keep)).unwrap_or_default()
}

/// Takes the lock, after removing files if the store has no room for it. Also returns the snapshots that may have gone.
fn take_lock(volume: &Volume, keep: Option<NonZeroUsize>) -> Result<(Claim, Vec<Snapshot>)> {
    let repository = &volume.repository;
    let try_lock = || Claim::take(repository, Purpose::Prune, "prune", None);
    match try_lock() {
        Err(error) if is_full(&error) => {}
        outcome => return Ok((outcome?, Vec::new())),
    }
    claim::ensure_prune_may_run(repository)?;
    let is_beside_job = claim::is_job_writing(repository)?;
    let (history, _) = volume.history()?;
    let forget = to_forget(&history, keep);
    let claim = Prune { repository, history: &history, forget: &forget, is_beside_job }.make_room(try_lock)?;
    Ok((claim, forget))
}

/// Returns the line that says what was done.
pub(super) fn prune(volume: &Volume, keep: Option<NonZeroUsize>) -> Result<String> {
    let repository = &volume.repository;
    let size_before = upkeep::size(repository)?;
    let (claim, mut forget) = take_lock(volume, keep)?;
    volume.while_holding(claim, |_| {
        let is_beside_job = claim::is_job_writing(repository)?;
        let (history, _) = volume.history()?;
        forget.extend(to_forget(&history, keep));
        forget.sort_by_key(|snapshot| (snapshot.number, snapshot.id));
        forget.dedup_by_key(|snapshot| snapshot.id);

        let unreadable = Prune { repository, history: &history, forget: &forget, is_beside_job }.run()?;
        if is_beside_job {
            note("a job is writing the volume, so packs that are partly needed stay until a prune after its end");
        }
        let size = upkeep::size(repository)?;
        let (snapshots, freed) = (counted(forget.len(), "snapshot"), size_before.saturating_sub(size));
        let summary = format!("removed {snapshots} and {freed} bytes; {size} bytes remain");
        unreadable.iter().for_each(note);
        ensure!(unreadable.is_empty(), "{summary}, but some of that is damaged: see `secmpi volume check`");
        Ok(summary)
    })
}
