//! The end of a submitted job. Its nodes seal what they have and leave, so that the allocation ends at once. The
//! driver then gets from their snapshots what it would have got from the nodes.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use secmpi_node::driver::{Driver, Exit, Reason, Step};
use secmpi_node::verdict::Report;
use secmpi_proto::control::{Erase, Finish, SealAtEnd, Watch};
use secmpi_proto::frame::{encode, receive};
use secmpi_proto::liveness::Loss;
use secmpi_proto::status::{Outcome, Phase, Sealing, Status};
use secmpi_proto::stdio::Bytes;
use secmpi_stage::Wanted;
use tokio::time::timeout;

use super::reach::{Job, all_nodes};
use super::record;
use super::sealed::SealedStore;
use super::submission::warnings;
use crate::console::note;
use crate::lock_file;
use crate::nodes::{Allocation, allocation};

/// How long a node is waited for that is told to leave. One that does not hear it leaves by itself.
const RELEASE_LIMIT: Duration = Duration::from_secs(10);
/// How long the end of an allocation that has lost a node is waited for, since its log is whole only then.
const ALLOCATION_END_LIMIT: Duration = Duration::from_secs(10);

/// Makes the job's store, and gives each node its key. This does nothing for a job that was not submitted.
pub(super) async fn prepare(job: &mut Job) -> Result<()> {
    let Some(allocation) = job.record.allocation().cloned() else { return Ok(()) };
    let store = SealedStore::create(&allocation).await;
    let store = store.with_context(|| format!("cannot make the store for the results, {}", allocation.results()))?;
    job.record.sealed_store = Some(store.clone());
    job.record.save()?;

    let job = &*job;
    let record = &job.record;
    let has_volume = record.volume.is_some();
    let tell = async |node: usize| {
        // All of a volume is on the first node, and what no pattern names stays in it.
        let has_results = !has_volume || node == 0 && !record.stage_out.is_empty();
        let wanted = has_results.then(|| Wanted {
            patterns: record.stage_out.clone(),
            inputs: record.staged_in.clone(),
            keeps_all_in_doubt: !has_volume,
        });
        let ticket = store.ticket(&allocation, record.nodes[node].key)?;
        Ok(job.call(node, SealAtEnd { ticket: Bytes(encode(&ticket)), wanted: Bytes(encode(&wanted)) }).await?)
    };
    all_nodes(job.nodes().map(|node| job.name(node)), join_all(job.nodes().map(tell)).await).map(drop)
}

/// Once the nodes have left, none can name the job's driver. The owner's commands take turns by this file instead, and
/// the one that has fetched the results leaves the outcome in it.
pub(super) struct FetchTurn {
    path: PathBuf,
    file: File,
}

impl FetchTurn {
    pub fn open(job: &Job) -> Result<Self> {
        let path = record::path(job.record.admission.job)?.with_extension("turn");
        Ok(Self { file: lock_file::open(&path)?, path })
    }

    /// Takes the turn if it is free.
    pub fn try_take(&self) -> Result<bool> {
        Ok(lock_file::try_lock(&self.file)?)
    }

    fn outcome(&self) -> Option<Outcome> {
        serde_json::from_reader(&self.file).ok()
    }

    /// Ends the turn, and leaves the outcome for those who wait if the job is gone.
    pub fn end(mut self, job: &Job) {
        if job.record.is_saved() {
            return;
        }
        let mut leave_outcome = || {
            if let Some(outcome) = &job.record.outcome {
                self.file.rewind()?;
                self.file.write_all(&serde_json::to_vec(outcome)?)?;
            }
            std::fs::remove_file(&self.path)
        };
        if let Err(error) = leave_outcome() {
            tracing::debug!(%error, "cannot remove the file by which commands take turns");
        }
    }
}

/// Takes the driver on from where following the job has left it, if the job is over. Returns an exit that is to take the
/// place of the driver's, if another command has fetched the results meanwhile.
pub(super) async fn collect(job: &mut Job, driver: &mut Driver, turn: &FetchTurn) -> Result<Option<Exit>> {
    let Some(allocation) = job.record.allocation().cloned() else { return Ok(None) };
    match driver.step() {
        Step::Deliver(_) | Step::Exit(Exit { reason: Reason::Undecided, .. }) => {}
        Step::Exit(Exit { reason: Reason::EndedElsewhere(_), .. }) => job.disconnect(),
        Step::Exit(Exit { reason: Reason::Left(Some(_)), .. }) if has_first_node_left(job).await => {}
        _ => return Ok(None),
    }
    lock_file::lock(&turn.file).await?;
    if !job.record.is_saved() {
        let outcome = turn.outcome();
        let code = outcome.as_ref().map_or(1, |outcome| outcome.exit_status);
        return Ok(Some(Exit { code, is_kept: false, reason: Reason::EndedElsewhere(outcome) }));
    }

    let mut reports = join_all(job.nodes().map(|node| await_sealing(job, node))).await;
    remember_distrust(job, &reports)?;
    // Slurm is asked first: a node that had no snapshot after its allocation had ended will never have one.
    let mut state =
        allocation.state_with_log(Duration::MAX).await.inspect_err(|error| tracing::debug!("{error:#}")).ok();
    if let Some(state) = state.as_ref().filter(|state| state.is_over) {
        for loss in reports.iter_mut().filter_map(|report| report.as_mut().err()) {
            if !matches!(loss, Loss::Untrusted(_)) {
                *loss = Loss::Exited(allocation::describe(state));
            }
        }
    }
    read_sealed(job, &mut reports).await?;
    release_if_all_is_sealed(job, &reports).await;

    // The cluster may say why a node is gone only after this command has noticed that it is.
    let has_lost_a_node = reports.iter().any(|report| matches!(report, Err(Loss::Gone(_))));
    if has_lost_a_node && state.as_ref().is_some_and(|state| !state.is_over) {
        state = allocation.await_end(ALLOCATION_END_LIMIT).await.or(state);
    }
    let has_gone_well = reports.iter().all(|report| report.as_ref().is_ok_and(|status| !status.was_stopped));
    if let Some(state) = state.filter(|state| !has_gone_well || state.was_requeued) {
        allocation::remarks(&state).iter().for_each(note);
    }
    driver.continue_from_sealed(reports);
    Ok(None)
}

/// A first node that only this command has lost may be working well.
async fn has_first_node_left(job: &Job) -> bool {
    match job.link(0) {
        Ok(_) => false,
        Err(Loss::Exited(_)) => true,
        Err(_) => job.record.read_sealed().await.is_ok_and(|sealed| sealed[0].is_some()),
    }
}

/// Ends the job on a node that is still there, and waits until it has sealed its results or has failed to.
async fn await_sealing(job: &Job, node: usize) -> Report {
    let gone = Vec::from_iter(job.nodes().filter(|&node| matches!(job.link(node), Err(Loss::Exited(_)))));
    let watch = async {
        job.call(node, Finish { failure: None, gone }).await?;
        let mut changes = job.open(node, Watch).await?;
        loop {
            let status: Status = receive(&mut changes).await?;
            if status.phase == Phase::Erased || !status.was_started || status.sealing != Sealing::Pending {
                return anyhow::Ok(status);
            }
        }
    };
    match watch.await {
        Ok(status) if status.phase == Phase::Erased => Err(Loss::Exited("it has erased the job".into())),
        Ok(status) => Ok(status),
        Err(error) => Err(job.loss_after(node, error)),
    }
}

/// A node that has left cannot be attested again, so the last verdict on it stands.
fn remember_distrust(job: &mut Job, reports: &[Report]) -> Result<()> {
    for (node, report) in job.record.nodes.iter_mut().zip(reports) {
        match report {
            Err(Loss::Untrusted(why)) => node.distrusted = Some(why.clone()),
            Ok(_) => node.distrusted = None,
            Err(_) => {}
        }
    }
    job.record.save()
}

/// Puts what the nodes have sealed in the place of their reports, and has the job read their files from there.
pub(super) async fn read_sealed(job: &Job, reports: &mut [Report]) -> Result<()> {
    for (node, sealed) in job.record.read_sealed().await?.into_iter().enumerate() {
        match (&job.record.nodes[node].distrusted, sealed, &reports[node]) {
            (Some(why), _, Err(_)) => reports[node] = Err(job.distrust(node, why)),
            (_, Some(sealed), _) => {
                reports[node] = Ok(sealed.status.clone());
                job.set_sealed(node, sealed);
            }
            (_, None, Err(Loss::Exited(why))) => {
                reports[node] = Err(Loss::Gone(format!("{why}, and the node has sealed no results")));
            }
            (_, None, _) => {}
        }
    }
    Ok(())
}

async fn release_if_all_is_sealed(job: &Job, reports: &[Report]) {
    let mut is_all_sealed = true;
    for node in job.nodes().filter(|&node| job.sealed(node).is_none()) {
        let Ok(status) = &reports[node] else { continue };
        is_all_sealed = false;
        if let Sealing::Failed(why) = &status.sealing {
            note(format_args!("{} could not seal its results, so they are fetched from it: {why}", job.name(node)));
        }
    }
    if is_all_sealed {
        release(job, None).await;
    }
}

/// Has the nodes that are still there erase the job. Their agents then end, and with them the allocation.
async fn release(job: &Job, outcome: Option<&Outcome>) {
    let erased = timeout(RELEASE_LIMIT, job.call_all(|| Erase { outcome: outcome.cloned() })).await;
    if erased.is_err() {
        tracing::debug!("not every node has confirmed that it leaves");
    }
    job.disconnect();
}

/// Takes all of the job from the cluster: from its nodes, from Slurm's queue, and from the storage.
pub(super) async fn erase(job: &Job, allocation: &Allocation, outcome: Option<&Outcome>) -> Vec<Result<(), Loss>> {
    release(job, outcome).await;
    warnings::remove(job.record.admission.job);
    let removed = allocation.remove(true).await.map_err(|error| Loss::Unreachable(format!("{error:#}")));
    vec![removed; job.nodes().len()]
}
