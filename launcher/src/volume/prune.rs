//! `secmpi volume prune`.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use secmpi_store::history::{History, Snapshot};
use secmpi_store::lock::{self, Holder};
use secmpi_store::{Prune, is_full, upkeep};

use super::claim::{self, Claim, Purpose};
use super::opened::Volume;
use crate::console::{counted, note, size};

/// How long `prune` waits for a job that is starting, or is amid a snapshot.
const BUSY_LIMIT: Duration = Duration::from_secs(60);
const BUSY_POLL: Duration = Duration::from_millis(200);

fn to_forget(history: &History, keep: Option<NonZeroUsize>, jobs: &[Holder]) -> Vec<Snapshot> {
    keep.map(|keep| history.older_than_newest(keep, jobs)).unwrap_or_default()
}

/// The jobs that are writing, once the store shows all that each of them needs.
fn writing_jobs(volume: &Volume) -> Result<Vec<Holder>> {
    let began = Instant::now();
    loop {
        let jobs = lock::writing_jobs(&volume.repository)?;
        let Some((busy, _)) = jobs.iter().find(|(_, is_busy)| *is_busy) else {
            return Ok(jobs.into_iter().map(|(job, _)| job).collect());
        };
        ensure!(
            began.elapsed() < BUSY_LIMIT,
            "{busy} is starting, or is taking a snapshot: try again later, or end it with `secmpi stop`"
        );
        std::thread::sleep(BUSY_POLL);
    }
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
    let jobs = &writing_jobs(volume)?;
    let (history, _) = volume.history()?;
    let forget = to_forget(&history, keep, jobs);
    let claim = Prune { repository, history: &history, forget: &forget, jobs }.make_room(try_lock)?;
    Ok((claim, forget))
}

/// Returns the line that says what was done.
pub(super) fn prune(volume: &Volume, keep: Option<NonZeroUsize>) -> Result<String> {
    let repository = &volume.repository;
    let size_before = upkeep::size(repository)?;
    let (claim, mut forget) = take_lock(volume, keep)?;
    volume.while_holding(claim, |_| {
        let jobs = &writing_jobs(volume)?;
        let (history, _) = volume.history()?;
        forget.extend(to_forget(&history, keep, jobs));
        forget.sort_by_key(|snapshot| (snapshot.number, snapshot.id));
        forget.dedup_by_key(|snapshot| snapshot.id);

        let unreadable = Prune { repository, history: &history, forget: &forget, jobs }.run()?;
        if !jobs.is_empty() {
            note(
                "a job is writing the volume, so some unneeded data stays in the store; prune again after the job has \
                 ended",
            );
        }
        let size_after = upkeep::size(repository)?;
        let snapshots = counted(forget.len(), "snapshot");
        let freed = size(size_before.saturating_sub(size_after));
        let remaining = size(size_after);
        let summary = format!("removed {snapshots} and {freed}; the store now holds {remaining}");
        unreadable.iter().for_each(note);
        ensure!(unreadable.is_empty(), "{summary}, but some of that is damaged: see `secmpi volume check`");
        Ok(summary)
    })
}
