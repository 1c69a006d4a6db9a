//! The commands that return to a job: `secmpi attach`, `status`, `stop` and `fetch`.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::future::join_all;
use secmpi_proto::control::{JobRequest, Request};
use secmpi_proto::frame::receive;
use secmpi_proto::status::{Phase, Status, VolumeStatus};
use secmpi_session::ConnectError;
use secmpi_stage::{Paths, State};

use super::driver::{self, Ending, Manner};
use super::reach::{Absence, Job};
use super::record::{self, Node, Record};
use super::signals::Signals;
use super::{attesting, delivery, enrol, input, verdict, volume};
use crate::console::{block_on, counted, note, print};
use crate::nodes::{Links, Purpose};

#[derive(clap::Args)]
pub(crate) struct AttachArgs {
    /// The job's ID, or its beginning [default: the only job]
    job: Option<String>,
    /// Bring back what this path or pattern names, instead of what the job was started with; repeat it for more
    #[arg(long, value_name = "PATH")]
    stage_out: Vec<PathBuf>,
    /// Write the results here [default: where the job was started]
    #[arg(long, value_name = "DIR")]
    results: Option<PathBuf>,
    /// Write the job's signed receipt here [default: as the job was started]
    #[arg(long, value_name = "FILE")]
    receipt: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct StatusArgs {
    /// The job's ID, or its beginning [default: all jobs]
    job: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct StopArgs {
    /// The job's ID, or its beginning [default: the only job]
    job: Option<String>,
    /// End it at once, drop its output and results, and forget it even if some nodes cannot be reached
    #[arg(long)]
    force: bool,
}

#[derive(clap::Args)]
pub(crate) struct FetchArgs {
    /// The job's ID, or its beginning
    job: String,
    /// Paths or patterns in the job's private working directory, or its volume
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// Write the files here [default: where the job was started]
    #[arg(long, value_name = "DIR")]
    results: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct BackgroundArgs {
    job: String,
}

type Replies = Vec<Result<Status, Absence>>;

/// Returns to a job's nodes, each of which must prove the key that it was admitted with.
async fn resume(record: Record, links: &Links, drive: bool) -> (Job, Replies) {
    let reach = async |node: &Node| {
        if record.version < record::VERSION {
            return Err(Absence::Away("an older secmpi started the job: return to it with that version".into()));
        }
        let link =
            links.open(&node.name, &node.route, Purpose::Resume { key: node.key }).await.map_err(
                |miss| match miss {
                    ConnectError::Gone(why) => Absence::Dead(why),
                    miss => Absence::Away(miss.to_string()),
                },
            )?;
        let reply = link.connection.call::<Status>(&Request::Resume { job: record.admission.job, drive }).await;
        Ok((link, reply.map_err(|error| Absence::Away(error.to_string()))?.0))
    };
    let mut reached = join_all(record.nodes.iter().map(reach)).await;
    // From another place a name may lead to another machine. Nodes that go on with the job know better.
    if reached.iter().flatten().any(|(_, status)| status.phase == Phase::Running && status.silent.is_empty()) {
        for absence in reached.iter_mut().filter_map(|node| node.as_mut().err()) {
            *absence = Absence::Away(absence.to_string());
        }
    }
    let split = |node: Result<_, Absence>| (node.clone().map(|(link, _)| link), node.map(|(_, status)| status));
    let (connected, replies) = reached.into_iter().map(split).unzip();
    (Job::new(record, links.owner.clone(), connected), replies)
}

/// Runs `command` on a job, and then disconnects without erasing anything.
fn with_job(record: Record, drive: bool, command: impl AsyncFnOnce(Job, Replies) -> Result<u8>) -> Result<ExitCode> {
    enrol::allow_descriptors_for(record.nodes.len());
    let mut links = Links::new(secmpi_config::owner_key()?);
    links.patience = record.times.patience;
    links.allowed = record.admission.allowed.iter().filter_map(|service| service.parse().ok()).collect();
    block_on(async {
        let (job, replies) = resume(record, &links, drive).await;
        let code = command(job, replies).await;
        links.leave().await;
        Ok(code?.into())
    })
}

/// Sees a job to its end, from wherever it was left.
async fn conclude(mut job: Job, replies: Replies, stop: bool) -> Result<Ending> {
    let mut signals = Signals::new()?;
    if let Some(outcome) = job.record.outcome.as_ref().filter(|_| job.record.version == record::VERSION) {
        let is_kept = !driver::erase(&job, &mut signals).await;
        driver::say_last_line(&job, outcome);
        return Ok(Ending { code: outcome.exit_status, is_kept });
    }
    if replies.iter().all(Result::is_err) {
        let (why, id) = (job.absences(&replies).join("\n"), job.record.short_id());
        bail!("{why}\nno node answers for the job: try again, or forget it with `secmpi stop --force {id}`");
    }
    let (verifier, refused) = tokio::select! {
        attested = attesting::on_return(&job) => attested.inspect_err(|_| _ = driver::leave(&job, 1))?,
        code = signals.interruption() => return Ok(Ending { code: driver::leave(&job, code), is_kept: true }),
    };
    refused.iter().for_each(|(node, why)| attesting::distrust(&job, *node, why));
    volume::offer_store(&job, true)?;
    if stop {
        job.tell_all(|| JobRequest::Stop);
    }
    let manner = match &replies[0] {
        Ok(first) if !first.was_started => Manner::Sweep,
        Ok(first) if first.has_open_input && first.phase == Phase::Running && !stop => {
            let takes_input = job.record.reads_terminal && std::io::stdin().is_terminal();
            if !takes_input {
                note(
                    "the program's input has not ended; if nothing carries it any more, a program that reads it will wait",
                );
            }
            Manner::Attach { takes_input }
        }
        _ => Manner::Attach { takes_input: false },
    };
    Ok(driver::drive(&mut job, manner, &verifier, &mut signals).await)
}

pub(crate) fn attach(args: AttachArgs) -> Result<ExitCode> {
    let mut record = Record::find(args.job.as_deref())?;
    record.results = args.results.map_or(Ok(record.results), std::path::absolute)?;
    record.receipt = args.receipt.map(std::path::absolute).transpose()?.or(record.receipt);
    if !args.stage_out.is_empty() {
        record.stage_out = Paths::check(&[], &args.stage_out)?.outputs;
    }
    with_job(record, true, async |job, replies| Ok(conclude(job, replies, false).await?.code))
}

pub(crate) fn stop(args: StopArgs) -> Result<ExitCode> {
    with_job(Record::find(args.job.as_deref())?, true, async |job, replies| {
        if !args.force {
            return Ok(conclude(job, replies, true).await?.is_kept.into());
        }
        let erased = job.call_all::<()>(|| JobRequest::Erase).await;
        for (node, reply) in erased.iter().enumerate() {
            if let Err(Absence::Away(why)) = reply {
                let (name, keep) = (job.name(node), job.record.times.keep);
                note(format_args!("{name}: {why}; it erases what it holds {keep} s after the job's end"));
            }
        }
        job.record.forget();
        Ok(0)
    })
}

pub(crate) fn fetch(args: FetchArgs) -> Result<ExitCode> {
    let mut record = Record::find(Some(&args.job))?;
    record.results = args.results.map_or(Ok(record.results), std::path::absolute)?;
    let patterns = Paths::check(&[], &args.paths)?.outputs;
    with_job(record, false, async |job, replies| {
        let absences = job.absences(&replies);
        ensure!(replies.iter().any(Result::is_ok), "{}", absences.join("\n"));
        if let Some((_, why)) = attesting::on_return(&job).await?.1.into_iter().next() {
            bail!(why);
        }
        if replies[0].as_ref().is_ok_and(|first| first.waits_for_store) {
            volume::offer_store(&job, false)?;
        }
        let present = delivery::present(&replies);
        let results = delivery::fetch(&job, &present, &patterns, State::Unsettled).await?;
        let lost = job.nodes().filter(|node| replies[*node].is_ok() && !present.contains(node));
        let lost = lost.map(|node| format!("{} lost the job's sandbox", job.name(node)));
        let unmatched = results.unmatched.iter().map(|path| format!("no node has {}", path.display()));
        let shortfalls: Vec<_> = absences.into_iter().chain(lost).chain(unmatched).chain(results.omitted).collect();
        ensure!(shortfalls.is_empty(), "{}", shortfalls.join("\n"));
        Ok(0)
    })
}

/// Carries the rest of a detached job's input, until that ends or the job does.
pub(crate) fn feed(args: BackgroundArgs) -> Result<ExitCode> {
    let mut record = Record::find(Some(&args.job))?;
    record.nodes.truncate(1);
    with_job(record, false, async |job, _| {
        let ((), mut changes) = job.call(0, JobRequest::Watch).await?;
        let ends =
            async { while receive::<Status>(&mut changes).await.is_ok_and(|status| status.phase < Phase::Ending) {} };
        tokio::select! {
            carried = input::carry(&job) => carried.map(|()| 0),
            () = ends => Err(anyhow!("the job has ended")),
        }
    })
}

/// Serves a detached job's store until its last snapshot is there. Pinning that is left to `attach`, which attests first.
pub(crate) fn serve_store(args: BackgroundArgs) -> Result<ExitCode> {
    let mut record = Record::find(Some(&args.job))?;
    record.nodes.truncate(1);
    with_job(record, false, async |job, _| {
        volume::offer_store(&job, false)?;
        let ((), mut changes) = job.call(0, JobRequest::Watch).await?;
        loop {
            match receive(&mut changes).await? {
                Status { phase: Phase::Over, was_started: true, .. } => break,
                Status { phase: Phase::Over, .. } => return Ok(0),
                _ => {}
            }
        }
        job.call::<VolumeStatus>(0, JobRequest::Snapshot).await.map(|_| 0)
    })
}

pub(crate) fn status(args: StatusArgs) -> Result<ExitCode> {
    let records = match args.job.as_deref() {
        Some(prefix) => vec![Record::find(Some(prefix))?],
        None => Record::files("")?.iter().map(|path| Record::load(path)).collect::<Result<_>>()?,
    };
    if records.is_empty() {
        note("there is no job");
    }
    enrol::allow_descriptors_for(records.iter().map(|record| record.nodes.len()).sum());
    let links = Links::new(secmpi_config::owner_key()?);
    block_on(async {
        let jobs = join_all(records.into_iter().map(|record| resume(record, &links, false))).await;
        links.leave().await;
        for (job, replies) in jobs {
            let (id, admission, condition) = (job.record.short_id(), &job.record.admission, condition(&job, &replies));
            let nodes = counted(admission.nodes.len(), "node");
            print(&format!("{id}  {}  {nodes}  {}  {condition}", admission.started, admission.level))?;
        }
        Ok(ExitCode::SUCCESS)
    })
}

fn condition(job: &Job, replies: &Replies) -> String {
    let statuses = || replies.iter().flatten();
    let names: Vec<&str> = job.nodes().map(|node| job.name(node)).collect();
    let is_over = statuses().all(|status| status.phase == Phase::Over) || statuses().any(|one| one.failure.is_some());
    let judged = || Some(verdict::judge(&names, replies, job.record.is_mpirun, None).filter(|_| is_over)?.outcome);
    let silent = statuses().flat_map(|status| &status.silent).find_map(|&node| names.get(node));
    match (job.record.outcome.clone().or_else(judged), &job.absences(replies)[..], silent) {
        (Some(outcome), ..) => match outcome.failure {
            Some(failure) => format!("failed: {failure}"),
            None => format!("ended with status {}", outcome.exit_status),
        },
        (None, absences @ [_, ..], _) => format!("unreachable: {}", absences.join("; ")),
        (None, [], Some(silent)) => format!("running; {silent} is silent"),
        _ if statuses().any(|status| status.waits_for_reader) => {
            "waiting for `secmpi attach` to read its output".into()
        }
        _ if statuses().any(|status| status.waits_for_store) => {
            "running; it needs `secmpi attach` to reach its volume's store".into()
        }
        _ if statuses().any(|status| status.was_stopped) => "stopping".into(),
        _ if statuses().any(|status| status.was_started) => match statuses().find_map(|one| one.unattested.as_ref()) {
            Some(why) => format!("running; {why}"),
            None => "running".into(),
        },
        _ => "not started".into(),
    }
}
