//! Jobs that outlive their command: `secmpi attach`, `status` and `stop`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use secmpi_proto::control::{Request, Status};

use super::conclude::{conclude, reported_failure};
use super::signals::Signals;
use super::state::{Node, State};
use super::supervise::{self, Watched};
use super::{Ending, Job, all_nodes, block_on, enrol};
use crate::console::{counted, note, print};
use crate::nodes::{Links, Purpose};

/// What a shell reports for a program that was killed.
const KILLED: u8 = 128 + libc::SIGKILL as u8;

#[derive(clap::Args)]
pub(crate) struct AttachArgs {
    /// The job's ID, or its beginning [default: the only job]
    job: Option<String>,
    /// Write the results of --stage-out here [default: where the job was started]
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
    /// Drop its results, and forget it even if some nodes cannot be reached
    #[arg(long)]
    force: bool,
}

/// Returns to a job's nodes, each of which must prove the key that it was admitted with.
async fn resume(state: State, links: &Links) -> (Job, Vec<Result<Status>>) {
    let reach = async |node: &Node| {
        let link =
            links.open(&node.name, &node.route, Purpose::Resume { directory: &node.directory, key: node.key }).await?;
        let (status, _) = link.connection.call(&Request::Resume { job: state.admission.job }).await?;
        anyhow::Ok((link, status))
    };
    let split = |reached: Result<_>| match reached {
        Ok((link, status)) => (Ok(link), Ok(status)),
        Err(error) => (Err(format!("{error:#}")), Err(error)),
    };
    let (links, statuses) = join_all(state.nodes.iter().map(reach)).await.into_iter().map(split).unzip();
    (Job { state, links }, statuses)
}

/// Runs `command`, and then disconnects without erasing anything.
fn with_links(nodes: usize, command: impl AsyncFnOnce(&Links) -> Result<u8>) -> Result<ExitCode> {
    enrol::allow_descriptors_for(nodes);
    let links = Links::new(secmpi_attest::owner_key()?);
    block_on(async {
        let code = command(&links).await;
        links.leave();
        Ok(code?.into())
    })
}

fn unreachable(job: &Job, statuses: Vec<Result<Status>>) -> Result<Vec<Status>> {
    all_nodes(job.state.nodes.iter().map(|node| node.name.as_str()), statuses)
}

pub(crate) fn attach(args: AttachArgs) -> Result<ExitCode> {
    let mut state = State::find(args.job.as_deref())?;
    state.results = args.results.map_or(Ok(state.results), std::path::absolute)?;
    state.receipt = args.receipt.map(std::path::absolute).transpose()?.or(state.receipt);
    let id = state.short_id();
    with_links(state.nodes.len(), async |links| {
        let (job, statuses) = resume(state, links).await;
        let mut signals = Signals::new()?;
        let mut watched = Watched::new(&job, 1);
        if job.state.outcome.is_none() && statuses[0].is_ok() {
            watched = tokio::select! {
                watched = supervise::follow(&job) => watched?,
                code = signals.interruption() => return Ok(leave(&id, code)),
            };
            // It was this end's connection or output that broke, and nothing must be erased for that.
            if watched.is_cut_short {
                return Ok(leave(&id, watched.code));
            }
        }
        // Unless the job itself has lost a node, one that is out of reach may hold results.
        let statuses = job.call_all::<Status>(&Request::Resume { job: job.state.admission.job }).await;
        if failure(&job, &statuses).is_none()
            && let Err(error) = unreachable(&job, statuses)
        {
            bail!("{error}\nthe job is left as it is: try again, or end it with `secmpi stop {id}`");
        }
        Ok(conclude(job, watched, links, &mut signals).await?.code)
    })
}

fn leave(id: &str, code: u8) -> u8 {
    note(format_args!("the nodes keep the job: return with `secmpi attach {id}`, or end it with `secmpi stop {id}`"));
    code
}

fn failure(job: &Job, statuses: &[Result<Status>]) -> Option<String> {
    job.state.outcome.as_ref().map_or_else(|| reported_failure(statuses), |outcome| outcome.failure.clone())
}

pub(crate) fn status(args: StatusArgs) -> Result<ExitCode> {
    let states = match args.job.as_deref() {
        Some(prefix) => vec![State::find(Some(prefix))?],
        None => State::files("")?.iter().map(|path| State::load(path)).collect::<Result<_>>()?,
    };
    if states.is_empty() {
        note("there is no detached job");
    }
    with_links(states.iter().map(|state| state.nodes.len()).sum(), async |links| {
        for (job, statuses) in join_all(states.into_iter().map(|state| resume(state, links))).await {
            let (admission, nodes) = (&job.state.admission, counted(job.state.admission.nodes.len(), "node"));
            let condition = condition(&job, statuses);
            print(&format!(
                "{}  {}  {nodes}  {}  {condition}",
                job.state.short_id(),
                admission.started,
                admission.level
            ))?;
        }
        Ok(0)
    })
}

fn condition(job: &Job, statuses: Vec<Result<Status>>) -> String {
    if let Some(failure) = failure(job, &statuses) {
        return format!("failed: {failure}");
    }
    match unreachable(job, statuses).map(|statuses| statuses.first().and_then(|first| first.exit)) {
        Err(error) => format!("unreachable: {error}"),
        Ok(None) if job.state.outcome.is_none() => "running".into(),
        Ok(exit) => format!(
            "ended with status {}",
            job.state.outcome.as_ref().map(|outcome| outcome.exit_status).or(exit).unwrap_or(1)
        ),
    }
}

pub(crate) fn stop(args: StopArgs) -> Result<ExitCode> {
    let state = State::find(args.job.as_deref())?;
    with_links(state.nodes.len(), async |links| {
        let (job, statuses) = resume(state, links).await;
        if args.force {
            job.call_all::<()>(&Request::Erase).await;
            job.state.forget();
            return Ok(0);
        }
        if statuses.iter().all(Result::is_err) {
            let error = unreachable(&job, statuses).err().map(|error| error.to_string()).unwrap_or_default();
            bail!(
                "{error}\nno node answers: try again, or forget the job with `secmpi stop --force {}`",
                job.state.short_id()
            );
        }
        let exit = statuses[0].as_ref().ok().and_then(|first| first.exit);
        let watched = Watched::new(&job, exit.unwrap_or(KILLED));
        let is_whole = statuses.iter().all(Result::is_ok);
        let Ending { kept, .. } = conclude(job, watched, links, &mut Signals::new()?).await?;
        Ok((kept.is_some() || !is_whole).into())
    })
}
