//! After the program: its processes are ended, its results fetched, the receipt written and the job erased.

use anyhow::{Result, anyhow};
use secmpi_proto::control::{Request, Status};

use super::supervise::{Signals, Watched, show_faults};
use super::{Ending, Job, staging};
use crate::console::{counted, note};
use crate::nodes::Links;
use crate::receipt::{self, Outcome};

pub(super) async fn conclude(mut job: Job, watched: Watched, links: &Links, signals: &mut Signals) -> Result<Ending> {
    let statuses = job.call_all::<Status>(&Request::Finish).await;
    let outcome = job.state.outcome.take().unwrap_or_else(|| outcome(&job, watched, &statuses));
    job.state.outcome = Some(outcome.clone());

    let reachable: Vec<usize> = (0..statuses.len()).filter(|&node| statuses[node].is_ok()).collect();
    let delivered = tokio::select! {
        delivered = deliver(&job, &reachable, &outcome, links) => delivered,
        _ = signals.interruption() => Err(anyhow!("interrupted while fetching the results")),
    };
    let results = match delivered {
        Ok(results) => results,
        Err(error) => return keep(job, error).await,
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

/// Also shows what went wrong, where that was not yet shown.
fn outcome(job: &Job, watched: Watched, statuses: &[Result<Status>]) -> Outcome {
    let (mut faults, mut bytes_encrypted) = (Vec::new(), 0);
    let (mut lost, mut reported) = (Vec::new(), None);
    for (node, status) in statuses.iter().enumerate() {
        match status {
            Ok(status) => {
                show_faults(status, &watched.shown_faults[node]);
                faults.extend_from_slice(&status.faults);
                bytes_encrypted += status.sealed;
                reported = reported.or(status.failure.clone());
            }
            Err(error) => lost.push(format!("lost {}: {error:#}", job.name(node))),
        }
    }
    let failure = watched.failure.or(lost.into_iter().next()).or(reported).inspect(|failure| note(failure));
    // A shell goes on after a fault has ended one mpirun, and its status is its own.
    let failed = failure.is_some() || (job.state.is_mpirun && !faults.is_empty());
    Outcome { exit_status: watched.code.max(failed.into()), failure, faults, bytes_encrypted, ended: receipt::now() }
}

async fn deliver(job: &Job, nodes: &[usize], outcome: &Outcome, links: &Links) -> Result<staging::Results> {
    let results = staging::stage_out(job, nodes).await?;
    if let Some(path) = &job.state.receipt {
        receipt::write(path, &links.owner, &job.state.admission, outcome, &job.state.staged_in, &results.files)?;
    }
    results
        .missing
        .iter()
        .for_each(|path| note(format_args!("no node has {}, so it was not staged out", path.display())));
    Ok(results)
}

/// Leaves the job on its nodes, for another try.
async fn keep(mut job: Job, error: anyhow::Error) -> Result<Ending> {
    note(format_args!("{error:#}"));
    if let Err(error) = job.detach().await {
        note(format_args!("{error:#}"));
    }
    let id = job.state.short_id();
    note(format_args!(
        "the nodes keep the results: try again with `secmpi attach {id}`, or drop them with `secmpi stop --force {id}`"
    ));
    Ok(Ending { code: 1, kept: Some(job.state.nodes[0].directory.clone()) })
}

/// A node that is out of reach erases an attached job by itself. A detached one stays on record until it is erased.
async fn erase(job: &mut Job) -> Result<()> {
    let mut erased = job.call_all::<()>(&Request::Erase).await.into_iter();
    let state = &mut job.state;
    state.nodes.retain(|_| erased.next().is_some_and(|reply| reply.is_err()));
    if state.nodes.is_empty() || !state.is_detached {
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
