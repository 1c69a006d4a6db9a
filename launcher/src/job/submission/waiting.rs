//! `secmpi status`, `attach` and `stop` for a job that has not started yet.

use std::time::Duration;

use anyhow::{Result, bail};
use secmpi_proto::gateway::Describe;
use secmpi_wire::JobId;
use serde::Serialize;

use super::background;
use super::queue::{QueueWatch, why_it_never_started};
use super::record::{Submission, Waiter};
use super::warnings::Warnings;
use crate::console::note;
use crate::job::record::{self, Record};
use crate::nodes::{Allocation, allocation};

/// The tasks of an array share one answer of Slurm's.
const MAX_AGE: Duration = Duration::from_secs(1);

/// `secmpi status --json` prints this as it stands.
#[derive(Serialize)]
pub(in crate::job) struct SubmissionSummary {
    pub id: JobId,
    pub submitted: String,
    pub login: String,
    pub slurm_job: Option<String>,
    pub array_index: Option<u32>,
    /// In words.
    pub condition: String,
    /// A process on this machine waits for the allocation, and will start the job.
    pub is_awaited: bool,
}

pub(in crate::job) async fn summarise(submission: &Submission) -> Result<SubmissionSummary> {
    let id = submission.short_id();
    let state = submission.allocation.state_with_log(MAX_AGE).await;
    let is_awaited = Waiter::try_take(submission.id)?.is_none();
    let condition = match (&submission.failure, &state) {
        (Some(failure), Ok(state)) if !state.is_over => format!("failed: {failure}; {}", allocation::describe(state)),
        (Some(failure), _) => format!("failed: {failure}"),
        (None, Err(error)) => format!("unreachable: {error:#}"),
        (None, Ok(state)) if state.is_over => {
            format!("failed: {}", why_it_never_started(&submission.allocation, state))
        }
        (None, Ok(state)) if is_awaited => allocation::describe(state),
        (None, Ok(state)) => format!(
            "{}; nothing waits to start it: run `secmpi attach {id}`, or `secmpi stop {id}`",
            allocation::describe(state)
        ),
    };
    Ok(SubmissionSummary {
        id: submission.id,
        submitted: submission.submitted.clone(),
        login: submission.allocation.gateway.destination.clone(),
        slurm_job: state.ok().and_then(|state| state.queued).map(|queued| queued.id),
        array_index: submission.allocation.task.array_index,
        condition: condition.replace('\n', "; "),
        is_awaited,
    })
}

/// Whether this is the first record of a submitted job, which lacks its staged files and the key of its results.
pub(in crate::job) fn is_being_prepared(record: &Record) -> bool {
    record.allocation().is_some() && record.sealed_store.is_none() && record.outcome.is_none()
}

/// Returns the job's record once that is whole. If no process waits to start the job, this starts one.
pub(in crate::job) async fn await_record(id: JobId, allocation: &Allocation) -> Result<Record> {
    // This command can ask for a password, and a process in the background cannot.
    allocation.gateway.call(Describe).await?;
    let mut watch = QueueWatch::new(allocation);
    loop {
        // Whoever has let go has left a record or a failure by then, unless it was killed.
        let unclaimed = Waiter::try_take(id)?;
        let path = record::path(id)?;
        if path.exists() {
            let record = Record::load(&path)?;
            if unclaimed.is_some() || !is_being_prepared(&record) {
                return Ok(record);
            }
        }
        if let Some(waiter) = unclaimed {
            let Some(submission) = Submission::load(id)? else { bail!("another secmpi command has ended job {id:.8}") };
            if let Some(failure) = submission.failure {
                Warnings::of(id).show();
                note(failure);
                allocation.remove(false).await?;
                Submission::forget(id);
                bail!("job {id:.8} has failed before its program started");
            }
            drop(waiter);
            let process = background::start(&submission).await?;
            note(format_args!(
                "nothing waited for the job; process {process} now does, and gives it this command's input"
            ));
        }
        let state = watch.look(true).await;
        watch.pause(state.as_ref()).await;
    }
}

/// With `force`, the job is forgotten even if the cluster is out of reach.
pub(in crate::job) async fn cancel(submission: Submission, force: bool) -> Result<()> {
    match submission.allocation.remove(false).await {
        Ok(()) => {
            // The process that waited for the job sees it end, and must not record that after this has forgotten it.
            let _waiter = Waiter::take(submission.id).await?;
            Submission::forget(submission.id);
            note(format_args!("job {} is cancelled; its program had not started", submission.short_id()));
        }
        Err(error) if force => {
            Submission::forget(submission.id);
            note(format_args!(
                "{error:#}\nthe job is forgotten, but may still be queued: cancel it there with scancel, or its nodes \
                 will give it back after its --patience"
            ));
        }
        Err(error) => {
            bail!("{error:#}\ntry again, or forget the job with `secmpi stop --force {}`", submission.short_id())
        }
    }
    Ok(())
}
