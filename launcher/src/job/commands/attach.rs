//! `secmpi attach` and `secmpi stop`. Each watches a job that another command drives, and drives one that none does.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use secmpi_node::driver::{Driver, Exit, Reason, Verb};
use secmpi_node::verdict::{Abort, Report};
use secmpi_proto::control::{Erase, Role, Stop};
use secmpi_proto::liveness::Loss;
use secmpi_proto::status::{DrivenBy, Phase};
use secmpi_stage::Paths;

use crate::console::{block_on, note};
use crate::job::follow::Relation;
use crate::job::lookup::{self, Known};
use crate::job::reach::Job;
use crate::job::returning::with_job;
use crate::job::sealing::{self, FetchTurn};
use crate::job::signals::Signals;
use crate::job::submission::waiting;
use crate::job::submission::warnings::Warnings;
use crate::job::{attesting, driver, record, volume};
use crate::nodes::Allocation;

#[derive(clap::Args)]
pub(crate) struct AttachArgs {
    /// The job's ID, or its first few characters [default: your job, if you have only one]
    job: Option<String>,
    /// Fetch the files that match this path or pattern, in place of the --stage-out that the job was started with.
    /// Repeat it for more
    #[arg(long, value_name = "PATH")]
    stage_out: Vec<PathBuf>,
    /// Write the results to this directory [default: the one in which the job was started]
    #[arg(long, value_name = "DIR")]
    results: Option<PathBuf>,
    /// Write the job's signed receipt to this file [default: the --receipt that the job was started with]
    #[arg(long, value_name = "FILE")]
    receipt: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct StopArgs {
    /// The job's ID, or its first few characters [default: your job, if you have only one]
    job: Option<String>,
    /// End the job at once and discard its output and results. Forget the job even if some of its nodes cannot be
    /// reached
    #[arg(long)]
    force: bool,
}

pub(crate) fn attach(args: AttachArgs) -> Result<ExitCode> {
    let mut record = match lookup::find(args.job.as_deref())? {
        Known::Started(record) => match record.allocation().filter(|_| waiting::is_being_prepared(&record)) {
            Some(allocation) => block_on(waiting::await_record(record.admission.job, allocation))?,
            None => *record,
        },
        Known::Queued(submission) => block_on(waiting::await_record(submission.id, &submission.allocation))?,
    };
    let has_own_wishes = !args.stage_out.is_empty() || args.results.is_some() || args.receipt.is_some();
    if let Some(results) = args.results {
        record.results = std::path::absolute(results)?;
    }
    if let Some(receipt) = args.receipt {
        record.receipt = Some(std::path::absolute(receipt)?);
    }
    if !args.stage_out.is_empty() {
        record.stage_out = Paths::check(&[], &args.stage_out)?.outputs;
    }
    let mut warnings = Warnings::of(record.admission.job);
    warnings.show();
    with_job(record, Role::Driver, async |job, reports| {
        let exit = see_to_its_end(job, reports, Verb::Attach).await;
        // The background process may still have been starting the job when this command came.
        warnings.show();
        let exit = exit?;
        if has_own_wishes && matches!(exit.reason, Reason::EndedElsewhere(_)) {
            bail!(
                "--stage-out, --results and --receipt had no effect, since the command that fetched the results used \
                 its own"
            );
        }
        Ok(exit.code)
    })
}

pub(crate) fn stop(args: StopArgs) -> Result<ExitCode> {
    let record = match lookup::find(args.job.as_deref())? {
        Known::Started(record) => *record,
        Known::Queued(submission) => {
            return block_on(waiting::cancel(*submission, args.force)).map(|()| ExitCode::SUCCESS);
        }
    };
    if args.force {
        return with_job(record, Role::Observer, async |job, _| give_up(&job).await);
    }
    with_job(record, Role::Driver, async |job, reports| {
        let exit = see_to_its_end(job, reports, Verb::Stop).await?;
        let has_lost_work = match &exit.reason {
            Reason::Delivered { outcome, .. } | Reason::EndedElsewhere(Some(outcome)) => outcome.outlasted_grace,
            Reason::Abandoned(_) => false,
            _ => true,
        };
        Ok((exit.is_kept || has_lost_work).into())
    })
}

async fn give_up_submitted(job: &Job, allocation: &Allocation) -> Result<u8> {
    // A command that watches the job then waits, and finds it gone.
    let turn = FetchTurn::open(job)?;
    turn.try_take()?;
    if let Some(Err(loss)) = sealing::erase(job, allocation, None).await.first() {
        note(format_args!("{loss}\nits sealed results stay in {}", allocation.results()));
    }
    job.record.forget();
    turn.end(job);
    Ok(0)
}

async fn give_up(job: &Job) -> Result<u8> {
    if let Some(allocation) = job.record.allocation() {
        return give_up_submitted(job, allocation).await;
    }
    for (node, reply) in job.call_all(|| Erase { outcome: None }).await.into_iter().enumerate() {
        if let Some(loss) = reply.err().filter(|loss| loss.may_hold_results()) {
            let keep = job.record.times.keep;
            note(format_args!(
                "{}: {loss}; that node erases what it holds {keep} s after the job's end",
                job.name(node)
            ));
        }
    }
    job.record.forget();
    Ok(0)
}

async fn see_to_its_end(mut job: Job, mut reports: Vec<Report>, verb: Verb) -> Result<Exit> {
    let mut signals = Signals::new()?;
    let names = job.record.names();
    let program = job.record.program_kind();
    if let Some(outcome) = job.record.outcome.clone().filter(|_| job.record.version == record::VERSION) {
        let mut driver = if job.record.was_abandoned {
            let abort = Abort { why: outcome.failure.unwrap_or_default(), code: outcome.exit_status };
            Driver::resume_abandoning(verb, names, reports, abort)
        } else {
            Driver::resume(verb, names, program, reports, Some(outcome))
        };
        return Ok(driver::conclude(&mut job, &mut driver, &mut signals).await);
    }
    let Some(nearest) = reports.iter().flatten().next() else {
        return end_without_nodes(job, reports, verb, &mut signals).await;
    };
    let is_driving = nearest.driven_by == DrivenBy::You;

    let attested = tokio::select! {
        attested = attesting::on_return(&job) => attested,
        code = signals.interruption() => {
            driver::say_how_to_return(&job);
            return Ok(Exit { code, is_kept: true, reason: Reason::Left(None) });
        }
    };
    let (verifier, refused) = attested.inspect_err(|_| driver::say_how_to_return(&job))?;
    // The job may have ended while its nodes were attested.
    for node in job.nodes() {
        if let Err(loss @ (Loss::Gone(_) | Loss::Exited(_))) = job.link(node)
            && reports[node].is_ok()
        {
            reports[node] = Err(loss);
        }
    }
    // A node that has failed to attest stays refused, even if it has left since.
    if refused.is_empty() && reports.iter().all(Result::is_err) {
        return end_without_nodes(job, reports, verb, &mut signals).await;
    }
    for (node, why) in refused {
        if !is_driving {
            bail!(why);
        }
        reports[node] = Err(attesting::distrust(&job, node, &why, is_driving));
    }

    if !is_driving {
        note("another secmpi command drives the job, and will fetch its results; this one watches");
    }
    volume::offer_store(&job, is_driving)?;
    if verb == Verb::Stop {
        job.tell_all(|| Stop);
    }
    let takes_input = is_driving && verb == Verb::Attach && takes_over_input(&job, &reports[0]);
    let mut driver = Driver::resume(verb, names, program, reports, None);
    Ok(driver::drive(&mut job, &mut driver, Relation::Returned { takes_input }, &verifier, &mut signals).await)
}

/// For a job of which every node is lost. Those of a submitted job may have sealed its results first.
async fn end_without_nodes(mut job: Job, reports: Vec<Report>, verb: Verb, signals: &mut Signals) -> Result<Exit> {
    if job.record.allocation().is_some() {
        let turn = FetchTurn::open(&job);
        let mut driver = Driver::resume(verb, job.record.names(), job.record.program_kind(), reports, None);
        return Ok(driver::conclude_submitted(&mut job, &mut driver, turn, signals).await);
    }
    let id = job.record.short_id();
    if !job.record.is_saved() {
        bail!("another secmpi command has ended job {id}");
    }
    let why = job.losses(&reports).join("\n");
    bail!("{why}\nno node answers for the job: try again, or forget it with `secmpi stop --force {id}`");
}

/// A terminal can take the place of the one that the job was started from. Nothing can take a pipe's.
fn takes_over_input(job: &Job, first: &Report) -> bool {
    let is_input_open = first.as_ref().is_ok_and(|first| first.has_open_input && first.phase == Phase::Running);
    let takes_input = is_input_open && job.record.reads_terminal && std::io::stdin().is_terminal();
    if is_input_open && !takes_input {
        note(
            "the program's input has not ended, and this command does not pass input on; if no other command does, a \
             program that reads it will wait",
        );
    }
    takes_input
}
