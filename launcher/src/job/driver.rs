//! Carrying out the driver's steps for a job that has its record, and telling the user how they ended.

use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use secmpi_attest::Verifier;
use secmpi_node::driver::{Driver, Event, Exit, Reason, Step};
use secmpi_node::verdict::{Abort, Report, Verdict};
use secmpi_proto::control::{Erase, Follow};
use secmpi_proto::liveness::Loss;
use secmpi_proto::status::Outcome;
use secmpi_proto::text::counted;
use tokio::time::timeout;

use super::follow::{Relation, after_output, follow};
use super::reach::Job;
use super::sealing::{self, FetchTurn};
use super::signals::Signals;
use super::{delivery, output};
use crate::console::{note, size};
use crate::receipt;

/// How long a silent node is waited for when a job that never started is taken away. It will erase the job by itself.
const ABANDON_LIMIT: Duration = Duration::from_secs(10);

/// Stays with a job that has started, and sees it to its end if that falls to this command.
pub(super) async fn drive(
    job: &mut Job,
    driver: &mut Driver,
    relation: Relation,
    verifier: &Verifier,
    signals: &mut Signals,
) -> Exit {
    // It is opened now, so that it is still there when another command has fetched the results and removed it.
    let turn = job.record.allocation().map(|_| FetchTurn::open(job));
    follow(job, driver, relation, verifier, signals).await;
    match turn {
        Some(turn) => conclude_submitted(job, driver, turn, signals).await,
        None => conclude(job, driver, signals).await,
    }
}

/// As [`conclude`], for a job whose nodes seal their results and leave.
pub(super) async fn conclude_submitted(
    job: &mut Job,
    driver: &mut Driver,
    turn: Result<FetchTurn>,
    signals: &mut Signals,
) -> Exit {
    let leave = |code, why| Some(Exit { code, is_kept: true, reason: Reason::Left(why) });
    let collect = async {
        let turn = turn.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let exit = sealing::collect(job, driver, turn).await?;
        if *driver.step() == Step::AwaitOutput {
            driver.handle(after_output(output::show(job, Follow::Unshown).await));
        }
        anyhow::Ok(exit)
    };
    let early_exit = tokio::select! {
        collected = collect => collected.unwrap_or_else(|error| leave(1, Some(format!("{error:#}")))),
        code = signals.interruption_but_sigterm() => leave(code, None),
    };
    let exit = match early_exit {
        Some(exit) => {
            report_exit(job, driver.reports(), &exit);
            exit
        }
        None => conclude(job, driver, signals).await,
    };
    if let Ok(turn) = turn {
        turn.end(job);
    }
    exit
}

/// Takes the steps from `Deliver` on.
pub(super) async fn conclude(job: &mut Job, driver: &mut Driver, signals: &mut Signals) -> Exit {
    loop {
        let step = driver.step().clone();
        tracing::debug!("next step: {step}");
        let work = async {
            match step {
                Step::Deliver(verdict) => Ok(deliver(job, driver.reports(), verdict).await),
                Step::Erase(outcome) => Ok(erase(job, outcome).await),
                Step::Abandon(abort) => Ok(abandon(job, abort).await),
                Step::Exit(exit) => Err(exit),
                step => unreachable!("{step:?} comes before the end of the job"),
            }
        };
        let next = tokio::select! {
            biased;
            next = work => next,
            code = signals.interruption_but_sigterm() => Ok(Event::Interrupted(code)),
        };
        match next {
            Ok(event) => driver.handle(event),
            Err(exit) => {
                report_exit(job, driver.reports(), &exit);
                return exit;
            }
        }
    }
}

async fn deliver(job: &mut Job, reports: &[Report], mut verdict: Verdict) -> Event {
    verdict.outcome.failure.iter().chain(&verdict.notes).for_each(note);
    verdict.outcome.ended = receipt::now();
    match delivery::deliver(job, reports, verdict).await {
        Ok(delivery::Delivered { outcome, is_in_doubt }) => Event::Delivered { outcome, is_in_doubt },
        Err(error) => Event::Failed(format!("{error:#}")),
    }
}

async fn erase(job: &mut Job, outcome: Outcome) -> Event {
    job.record.outcome = Some(outcome.clone());
    save(job);
    if let Some(allocation) = job.record.allocation() {
        return Event::Erased(sealing::erase(job, allocation, Some(&outcome)).await);
    }
    Event::Erased(job.call_all(|| Erase { outcome: Some(outcome.clone()) }).await)
}

async fn abandon(job: &mut Job, abort: Abort) -> Event {
    let outcome =
        Outcome { exit_status: abort.code, failure: Some(abort.why), ended: receipt::now(), ..Outcome::default() };
    job.record.outcome = Some(outcome.clone());
    job.record.was_abandoned = true;
    let job = &*job;
    if let Some(allocation) = job.record.allocation() {
        return Event::Erased(sealing::erase(job, allocation, Some(&outcome)).await);
    }
    let erase =
        async |node| match timeout(ABANDON_LIMIT, job.call(node, Erase { outcome: Some(outcome.clone()) })).await {
            Ok(reply) => reply.map_err(|error| job.loss_after(node, error)),
            Err(_) => Err(Loss::Unreachable("no answer".into())),
        };
    Event::Erased(join_all(job.nodes().map(erase)).await)
}

/// A record that is out of date costs at most a second copy of a result.
fn save(job: &Job) {
    if let Err(error) = job.record.save() {
        note(format_args!("warning: {error:#}"));
    }
}

fn report_exit(job: &Job, reports: &[Report], exit: &Exit) {
    let id = job.record.short_id();
    match &exit.reason {
        Reason::Delivered { outcome, is_in_doubt } => {
            if job.record.outcome.is_some() {
                settle_record(job, reports, exit.is_kept);
            } else {
                save(job);
                job.losses(reports).iter().for_each(note);
                let flag = if *is_in_doubt { " --stage-out PATH" } else { "" };
                let keeper = match job.record.allocation() {
                    Some(_) => "the cluster keeps the sealed results".into(),
                    None => format!("the nodes keep the job for {} s", job.record.times.keep),
                };
                note(format_args!(
                    "{keeper}: fetch more with `secmpi attach {id}{flag}`, or drop it with `secmpi stop --force {id}`"
                ));
            }
            say_last_line(job, outcome);
        }
        Reason::Abandoned(abort) => {
            note(&abort.why);
            settle_record(job, reports, exit.is_kept);
        }
        Reason::EndedElsewhere(Some(outcome)) => {
            outcome.failure.iter().for_each(note);
            note(format_args!("another secmpi command has fetched the results of job {id}"));
            say_last_line(job, outcome);
        }
        Reason::EndedElsewhere(None) => note("another secmpi command has ended the job"),
        Reason::Undecided => {
            job.losses(reports).iter().for_each(note);
            if reports.iter().flatten().any(|status| status.uses_private_directory) {
                note(format_args!("`secmpi fetch {id} .` copies what the other nodes have"));
            }
            say_how_to_return(job);
        }
        Reason::Left(why) => {
            why.iter().for_each(note);
            say_how_to_return(job);
        }
    }
}

/// The record goes only when every node has erased the job.
fn settle_record(job: &Job, reports: &[Report], is_kept: bool) {
    if !is_kept {
        return job.record.forget();
    }
    save(job);
    job.losses(reports).iter().for_each(note);
    let id = job.record.short_id();
    note(format_args!("a node may still hold the job: run `secmpi stop {id}` to end it, or add --force to forget it"));
}

pub(super) fn say_how_to_return(job: &Job) {
    if job.record.is_saved() {
        let id = job.record.short_id();
        let keeper = match job.record.allocation() {
            Some(_) => "the cluster keeps the job, and then its sealed results".into(),
            None => format!("the nodes keep the job until {} s after its end", job.record.times.keep),
        };
        note(format_args!("{keeper}: return with `secmpi attach {id}`, or end it with `secmpi stop {id}`"));
    }
}

fn say_last_line(job: &Job, outcome: &Outcome) {
    let admission = &job.record.admission;
    let fabric = admission.fabric.as_ref().map(|provider| format!(" over the fabric {provider},")).unwrap_or_default();
    note(format_args!(
        "job {} ended with status {} on {}: level {}, suite {}, {} encrypted by sectcp{fabric} and {} by the private network",
        job.record.short_id(),
        outcome.exit_status,
        counted(admission.nodes.len(), "node"),
        admission.level,
        admission.suite,
        size(outcome.bytes_encrypted),
        size(outcome.bytes_private),
    ));
}
