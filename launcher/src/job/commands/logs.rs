//! `secmpi logs`: a job's output so far, or its agents' logs. It takes nothing away from the job.

use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use secmpi_proto::control::{Follow, GetAgentLog, Role};

use crate::console::print;
use crate::job::attesting;
use crate::job::lookup::find_started;
use crate::job::output::{self, OutputError};
use crate::job::reach::Job;
use crate::job::returning::{with_job, with_node};
use crate::job::signals::Signals;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The job's ID, or its first few characters [default: your job, if you have only one]
    job: Option<String>,
    /// Keep printing the output until the program ends
    #[arg(long, short)]
    follow: bool,
    /// Print the log of each node's agent, instead of the program's output
    #[arg(long, conflicts_with = "follow")]
    agents: bool,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let record = find_started(args.job.as_deref())?;
    if args.agents {
        return with_job(record, Role::Observer, async |job, _| print_agent_logs(&job).await);
    }
    let from = if args.follow { Follow::All } else { Follow::SoFar };
    with_node(record, 0, async |job| {
        let mut signals = Signals::new()?;
        tokio::select! {
            code = print_output(&job, from) => code,
            code = signals.interruption() => Ok(code),
        }
    })
}

async fn print_output(job: &Job, from: Follow) -> Result<u8> {
    attesting::require_all(job).await?;
    match output::show(job, from).await {
        // A reader that has seen enough, such as `head`, is no error.
        Err(OutputError::Write(error)) if error.kind() == ErrorKind::BrokenPipe => Ok(0),
        Err(OutputError::FirstNodeLost(loss)) => Err(loss).context(job.name(0).to_owned()),
        shown => Ok(shown.map(|()| 0)?),
    }
}

/// The nodes are not attested again for this, since a log is wanted most when that fails. It is printed as plain text.
async fn print_agent_logs(job: &Job) -> Result<u8> {
    let logs = job.call_all(|| GetAgentLog).await;
    for (node, log) in logs.iter().enumerate() {
        for line in log.iter().flat_map(|log| log.lines()) {
            print(&format!("{}: {line}", job.name(node)))?;
        }
    }
    let losses = job.losses(&logs);
    ensure!(losses.is_empty(), "{}", losses.join("\n"));
    Ok(0)
}
