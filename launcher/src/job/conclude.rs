//! After the program: its processes are ended, its results fetched, the receipt written and the job erased.

use std::time::Duration;

use anyhow::{Result, anyhow};
use secmpi_proto::control::{Request, Status};

use super::signals::Signals;
use super::supervise::{Watched, show_faults};
use super::{Ending, Job, staging};
use crate::console::{counted, note};
use crate::nodes::Links;
use crate::receipt::{self, Outcome};

/// The pause between tries, when neither the results nor the job's record can be written.
const RETRY: Duration = Duration::from_secs(10);

pub(super) async fn conclude(mut job: Job, watched: Watched, links: &Links, signals: &mut Signals) -> Result<Ending> {
    let statuses = job.call_all::<Status>(&Request::Finish).await;
    let outcome = job.state.outcome.take().unwrap_or_else(|| outcome(&job, watched, &statuses));
    job.state.outcome = Some(outcome.clone());

    let reachable: Vec<usize> = (0..statuses.len()).filter(|&node| statuses[node].is_ok()).collect();
    // If the link breaks while results are on their way, the nodes must still have them.
    if !job.state.stage_out.is_empty() {
        let _ = job.detach(&reachable).await;
    }
    let results = loop {
        let error = tokio::select! {
            // With nothing to fetch, a signal that came late must not leave the job on its nodes.
            biased;
            delivered = deliver(&job, &reachable, &outcome, links) => match delivered {
                Ok(results) => break results,
                Err(error) => error,
            },
            _ = signals.interruption() => anyhow!("interrupted while fetching the results"),
        };
        note(format_args!("{error:#}"));
        let _ = job.detach(&reachable).await.inspect_err(|error| note(format_args!("{error:#}")));
        if job.state.nodes.iter().any(|node| node.is_detached) {
            return Ok(leave_for_later(&job));
        }
        note(format_args!("trying again in {} s; the nodes erase the results if you interrupt this", RETRY.as_secs()));
        if let Ok(code) = tokio::time::timeout(RETRY, signals.interruption()).await {
            return Ok(Ending { code, kept: None });
        }
    };
    let complete = results.missing.is_empty();
    job.state.staged_out = results.files;
    erase(&mut job).await?;
    let admission = &job.state.admission;
    note(format_args!(
        "job {} ended with status {} on {}: level {}, suite {}, {} bytes encrypted",
        job.state.short_id(),
        outcome.exit_status,
        counted(admission.nodes.len(), "node"),
        admission.level,
        admission.suite,
        outcome.bytes_encrypted,
    ));
    Ok(Ending { code: if complete { outcome.exit_status } else { outcome.exit_status.max(1) }, kept: None })
}

/// Why the nodes ended the job. Once the program has ended by itself, nothing that befalls the others counts.
pub(super) fn reported_failure(statuses: &[Result<Status>]) -> Option<String> {
    match statuses.first()? {
        Ok(Status { exit: Some(_), failure, .. }) => failure.clone(),
        _ => statuses.iter().flatten().find_map(|status| status.failure.clone()),
    }
}

/// Also shows what went wrong, where that was not yet shown.
fn outcome(job: &Job, watched: Watched, statuses: &[Result<Status>]) -> Outcome {
    let (mut faults, mut bytes_encrypted) = (Vec::new(), 0);
    let mut lost = None;
    for (node, status) in statuses.iter().enumerate() {
        match status {
            Ok(status) => {
                show_faults(status, &watched.shown_faults[node]);
                faults.extend_from_slice(&status.faults);
                bytes_encrypted += status.sealed;
            }
            // The nodes of a detached job report a loss themselves; this one is only out of the owner's reach.
            Err(_) if job.state.nodes[node].is_detached => {}
            Err(error) => lost = lost.or(Some(format!("lost {}: {error:#}", job.name(node)))),
        }
    }
    let failure = watched.failure.or(lost).or(reported_failure(statuses)).inspect(|failure| note(failure));
    // A shell goes on after a fault has ended one mpirun, and its status is its own.
    let failed = failure.is_some() || (job.state.is_mpirun && !faults.is_empty());
    Outcome {
        exit_status: watched.code.max(failed.into()),
        failure,
        faults,
        bytes_encrypted,
        bytes_private: 0,
        ended: receipt::now(),
    }
}

async fn deliver(job: &Job, nodes: &[usize], outcome: &Outcome, links: &Links) -> Result<staging::Results> {
    let results = staging::stage_out(job, nodes).await?;
    if let Some(path) = &job.state.receipt {
        let [inputs, outputs] = [&job.state.staged_in, &results.files].map(|files| {
            let files = files.iter().cloned();
            Vec::from_iter(files.map(|file| secmpi_stage::File {
                path: file.path,
                size: file.size,
                sha256: file.sha256,
            }))
        });
        receipt::write(path, &links.owner, &job.state.admission, outcome, &inputs, &outputs)?;
    }
    results
        .missing
        .iter()
        .for_each(|path| note(format_args!("no node has {}, so it was not staged out", path.display())));
    Ok(results)
}

fn leave_for_later(job: &Job) -> Ending {
    let id = job.state.short_id();
    note(format_args!(
        "the nodes keep the results: try again with `secmpi attach {id}`, or drop them with `secmpi stop --force {id}`"
    ));
    Ending { code: 1, kept: Some(job.state.nodes[0].directory.clone()) }
}

/// A node that is out of reach erases an attached job by itself. A detached one stays on record until it is erased.
async fn erase(job: &mut Job) -> Result<()> {
    let mut erased = job.call_all::<()>(&Request::Erase).await.into_iter();
    let state = &mut job.state;
    state.nodes.retain(|node| erased.next().is_some_and(|reply| reply.is_err()) && node.is_detached);
    if state.nodes.is_empty() {
        state.forget();
        return Ok(());
    }
    let names: Vec<&str> = state.nodes.iter().map(|node| node.name.as_str()).collect();
    note(format_args!(
        "{} may still hold the job: run `secmpi stop {}` again, with --force to forget it",
        names.join(", "),
        state.short_id()
    ));

    state.save()
}
