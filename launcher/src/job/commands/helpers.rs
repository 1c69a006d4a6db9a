//! The commands that `--detach` leaves running in the background. Their interfaces are internal.

use std::process::ExitCode;

use anyhow::{Result, bail};
use secmpi_proto::control::{Snapshot, Watch};
use secmpi_proto::frame::receive;
use secmpi_proto::status::{Phase, Status};

use crate::job::lookup::find_started;
use crate::job::reach::Job;
use crate::job::returning::with_node;
use crate::job::{input, volume};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The job's ID
    job: String,
}

/// Carries the rest of a detached job's input, until that ends or the job does.
pub(crate) fn feed(args: Args) -> Result<ExitCode> {
    with_node(find_started(Some(&args.job))?, 0, async |job| {
        tokio::select! {
            carried = input::carry(&job) => carried.map(|()| 0),
            _ = await_phase(&job, Phase::Ending) => bail!("the job has ended"),
        }
    })
}

/// Serves a detached job's store until its last snapshot is there. Pinning that is left to `attach`, which attests first.
pub(crate) fn serve_store(args: Args) -> Result<ExitCode> {
    with_node(find_started(Some(&args.job))?, 0, async |job| {
        volume::offer_store(&job, false)?;
        let status = await_phase(&job, Phase::Over).await?;
        if status.was_started && status.phase == Phase::Over {
            job.call(0, Snapshot).await?;
        }
        Ok(0)
    })
}

async fn await_phase(job: &Job, phase: Phase) -> Result<Status> {
    let mut changes = job.open(0, Watch).await?;
    loop {
        let status: Status = receive(&mut changes).await?;
        if status.phase >= phase {
            return Ok(status);
        }
    }
}
