//! The one way in which a started job comes to its end, whichever command is with it.
//!
//! ```text
//! follow ──► settle ──► deliver ──► erase
//!    └──────────┴──────────┴──────────┴──► leave: the nodes keep the job, and `attach` begins here again
//! ```
//!
//! Only `settle` decides whether the job succeeded, and only from every node's report. Only `erase` takes anything
//! from a node, and it is reached only once the owner has all. Whatever else happens leaves the job as it is.

use std::future::pending;
use std::io::{ErrorKind, IsTerminal};
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{FusedFuture, select_all};
use secmpi_attest::Verifier;
use secmpi_proto::control::JobRequest;
use secmpi_proto::status::Status;
use tokio::time::sleep;

use super::delivery::{self, Delivered};
use super::follow::{self, Reports, Unshown};
use super::reach::{Absence, Job};
use super::signals::{Signals, status_of};
use super::verdict::{self, Abort, Verdict};
use super::{attesting, input};
use crate::console::{self, RawMode, counted, note};
use crate::receipt::Outcome;

/// How long the program gets to end by itself after Ctrl-C.
const WIND_DOWN: Duration = Duration::from_secs(10);
/// By then the nodes have said so, if a `SIGTERM` was for every process of the job.
const SIGNAL_SPREAD: Duration = Duration::from_secs(1);

/// The command that is with the job.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Manner {
    /// It stands for mpirun, so its input and its signals are the program's.
    Run,
    /// It only watches, though it may take the place of a terminal that is gone.
    Attach { takes_input: bool },
    /// It finds a job that never started, or has ended it at once; there is no output to wait for.
    Sweep,
}

pub(super) struct Ending {
    pub code: u8,
    /// A node may still hold the job.
    pub is_kept: bool,
}

/// The job is left as it is, and the command exits with this status.
struct Leave(u8);

type Replies = Vec<Result<Status, Absence>>;

pub(super) async fn drive(job: &mut Job, manner: Manner, verifier: &Verifier, signals: &mut Signals) -> Ending {
    let steps = async {
        let (replies, abort) = follow(job, manner, verifier, signals).await?;
        let verdict = settle(job, &replies, abort)?;
        let delivered = unless_interrupted(signals, deliver(job, &replies, verdict)).await??;
        Ok((replies, delivered))
    };
    let (replies, Delivered { outcome, is_in_doubt }) = match steps.await {
        Ok(done) => done,
        Err(Leave(code)) => return Ending { code: leave(job, code), is_kept: true },
    };
    let may_hold_more = replies.iter().any(|reply| matches!(reply, Err(Absence::Away(_) | Absence::Distrusted(_))));
    let (id, keep) = (job.record.short_id(), job.record.times.keep);
    let is_kept = if may_hold_more || is_in_doubt {
        save(job);
        job.absences(&replies).iter().for_each(note);
        let flag = if is_in_doubt { " --stage-out PATH" } else { "" };
        note(format_args!(
            "the nodes keep the job for {keep} s: fetch more with `secmpi attach {id}{flag}`, or drop it with `secmpi stop --force {id}`"
        ));
        true
    } else {
        job.record.outcome = Some(outcome.clone());
        !erase(job, signals).await
    };
    say_last_line(job, &outcome);
    Ending { code: outcome.exit_status, is_kept }
}

pub(super) fn leave(job: &Job, code: u8) -> u8 {
    let (id, keep) = (job.record.short_id(), job.record.times.keep);
    if job.record.is_saved() {
        note(format_args!(
            "the nodes keep the job, until {keep} s after its end: return with `secmpi attach {id}`, or end it with `secmpi stop {id}`"
        ));
    }
    code
}

/// Stays until the job's processes have ended and its output is shown, and returns each node's last report.
async fn follow(
    job: &Job,
    manner: Manner,
    verifier: &Verifier,
    signals: &mut Signals,
) -> Result<(Replies, Option<Abort>), Leave> {
    let takes_input = matches!(manner, Manner::Run | Manner::Attach { takes_input: true });
    let _raw = (takes_input && job.record.has_terminal && std::io::stdin().is_terminal()).then(RawMode::enter);
    let reports = Reports::new(job);
    let mut output =
        pin!(async { if manner == Manner::Sweep { Ok(()) } else { follow::show_output(job).await } }.fuse());
    let feed = async {
        match takes_input {
            true => match input::carry(job).await {
                Err(error) if job.link(0).is_ok() => Abort { why: format!("{error:#}"), code: 1 },
                _ => pending().await,
            },
            false => pending().await,
        }
    };
    let failed = |why| Abort { why, code: 1 };
    let attest = select_all(job.nodes().map(|node| Box::pin(attesting::keep_attesting(job, node, verifier))));
    let mut abort = tokio::select! {
        biased;
        why = reports.watch(job) => why.map(failed),
        (why, ..) = attest => Some(failed(why)),
        shown = &mut output => after_output(job, manner, shown)?,
        abort = pass_signals(job, manner, &reports, signals) => Some(abort?),
        abort = feed => Some(abort),
    };

    let why = abort.as_ref().map(|abort| abort.why.clone());
    let rest = async { if output.is_terminated() { Ok(()) } else { output.await } };
    let finish = job.call_all::<Status>(|| JobRequest::Finish(why.clone()));
    let (replies, shown) = unless_interrupted(signals, async { tokio::join!(finish, rest) }).await?;
    match shown {
        Err(Unshown::FirstIsAbsent) if replies[0].is_err() => {}
        shown => abort = abort.or(after_output(job, manner, shown)?),
    }
    replies.iter().enumerate().for_each(|(node, reply)| reply.iter().for_each(|last| reports.show_faults(node, last)));
    Ok((replies, abort))
}

fn after_output(job: &Job, manner: Manner, shown: Result<(), Unshown>) -> Result<Option<Abort>, Leave> {
    match (shown, job.link(0)) {
        (Ok(()), _) => Ok(None),
        // As with any command in a pipeline, a reader that leaves has had what it wanted.
        (Err(Unshown::Write(error)), _) if error.kind() == ErrorKind::BrokenPipe => {
            let abort =
                Abort { why: "the reader of the program's output has left".into(), code: status_of(libc::SIGPIPE) };
            if manner == Manner::Run { Ok(Some(abort)) } else { Err(Leave(abort.code)) }
        }
        (Err(Unshown::Write(error)), _) => Err(left(format_args!("cannot write the program's output: {error}"))),
        (_, Err(absence @ (Absence::Dead(_) | Absence::Distrusted(_)))) => {
            Ok(Some(Abort { why: absence.describe(job.name(0)), code: 1 }))
        }
        (_, Err(away)) => Err(left(format_args!("{}: {away}", job.name(0)))),
        (_, Ok(_)) => Err(left(format_args!("{}: the output broke off", job.name(0)))),
    }
}

fn left(why: impl std::fmt::Display) -> Leave {
    note(why);
    Leave(1)
}

/// Returns only if the command is to leave, or the program has outlasted an interrupt.
async fn pass_signals(job: &Job, manner: Manner, reports: &Reports, signals: &mut Signals) -> Result<Abort, Leave> {
    let (mut interrupt, mut deadline) = (libc::SIGINT, pin!(sleep(Duration::MAX).fuse()));
    let mut is_interrupted = false;
    loop {
        let number = tokio::select! {
            number = signals.next() => number,
            () = &mut deadline => return Ok(Abort { why: "the job was interrupted".into(), code: status_of(interrupt) }),
        };
        match (number, manner) {
            (libc::SIGWINCH, _) => {
                console::window_size().into_iter().for_each(|size| job.tell(0, JobRequest::Resize(size)))
            }
            (libc::SIGUSR1 | libc::SIGUSR2, _) => job.tell(0, JobRequest::Signal(number)),
            (libc::SIGTERM, Manner::Run) => job.tell_all(|| JobRequest::Stop),
            (libc::SIGINT | libc::SIGQUIT, Manner::Run) => {
                job.tell(0, JobRequest::Signal(number));
                if !std::mem::replace(&mut is_interrupted, true) {
                    interrupt = number;
                    deadline.set(sleep(WIND_DOWN).fuse());
                }
            }
            (libc::SIGTERM, _) if sleep(SIGNAL_SPREAD).map(|()| reports.is_stopping.get()).await => {}
            _ => return Err(Leave(status_of(number))),
        }
    }
}

/// `SIGTERM` is no interruption here: after it, fetching is the very thing to do with the time that is left.
async fn unless_interrupted<T>(signals: &mut Signals, step: impl Future<Output = T>) -> Result<T, Leave> {
    let mut step = pin!(step);
    loop {
        tokio::select! {
            biased;
            done = &mut step => return Ok(done),
            code = signals.interruption() => if code != status_of(libc::SIGTERM) { return Err(Leave(code)) },
        }
    }
}

fn settle(job: &Job, replies: &Replies, abort: Option<Abort>) -> Result<Verdict, Leave> {
    if !job.record.is_saved() && replies.iter().any(Result::is_err) {
        return Err(left("another secmpi command has ended the job"));
    }
    let names: Vec<&str> = job.nodes().map(|node| job.name(node)).collect();
    let verdict = verdict::judge(&names, replies, job.record.is_mpirun, abort);
    let verdict = verdict.ok_or_else(|| {
        job.absences(replies).iter().for_each(note);
        if replies.iter().flatten().any(|status| status.uses_private_directory) {
            note(format_args!("`secmpi fetch {} .` copies what the other nodes have", job.record.short_id()));
        }
        Leave(1)
    })?;
    verdict.outcome.failure.iter().chain(&verdict.notes).for_each(note);
    Ok(verdict)
}

async fn deliver(job: &mut Job, replies: &Replies, verdict: Verdict) -> Result<Delivered, Leave> {
    let code = verdict.outcome.exit_status.max(1);
    delivery::deliver(job, replies, verdict).await.map_err(|error| {
        note(format_args!("{error:#}"));
        Leave(code)
    })
}

/// A record that is out of date costs at most a second copy of a result.
fn save(job: &Job) {
    let _ = job.record.save().inspect_err(|error| note(format_args!("warning: {error:#}")));
}

/// Returns whether no node holds the job any more.
pub(super) async fn erase(job: &Job, signals: &mut Signals) -> bool {
    save(job);
    let Ok(mut replies) = unless_interrupted(signals, job.call_all::<()>(|| JobRequest::Erase)).await else {
        return false;
    };
    replies.iter_mut().filter(|reply| matches!(reply, Err(Absence::Dead(_)))).for_each(|reply| *reply = Ok(()));
    let absences = job.absences(&replies);
    if absences.is_empty() {
        job.record.forget();
    } else {
        let id = job.record.short_id();
        note(format_args!(
            "{}\nit may still hold the job: run `secmpi stop {id}`, with --force to forget it",
            absences.join("\n")
        ));
    }
    absences.is_empty()
}

pub(super) fn say_last_line(job: &Job, outcome: &Outcome) {
    let admission = &job.record.admission;
    note(format_args!(
        "job {} ended with status {} on {}: level {}, suite {}, {} bytes encrypted by sectcp and {} by the private network",
        job.record.short_id(),
        outcome.exit_status,
        counted(admission.nodes.len(), "node"),
        admission.level,
        admission.suite,
        outcome.bytes_encrypted,
        outcome.bytes_private,
    ));
}
