//! A Slurm job that the owner has submitted from its own machine.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use secmpi_proto::frame::receive;
use secmpi_proto::gateway::{Inspect, PutVmFile, Remove, Task, TaskState};
use secmpi_proto::request::{Refusal, Reply};
use secmpi_store::Location;
use secmpi_store::ssh::SshPlace;
use serde::{Deserialize, Serialize};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, BufReader};
use tokio::time::sleep;

use super::gateway::Gateway;

/// How many lines of a job's log are shown.
const MAX_REMARKS: usize = 10;
const FILE_PIECE: usize = 1 << 20;
/// Before a file is sent again.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Allocation {
    pub gateway: Gateway,
    pub task: Task,
}

impl Allocation {
    /// What Slurm said of it no more than `max_age` ago. That it is over is never stale.
    pub async fn state(&self, max_age: Duration) -> Result<TaskState> {
        self.gateway.call(Inspect { task: self.task.clone(), max_age, wants_log: false }).await
    }

    pub async fn state_with_log(&self, max_age: Duration) -> Result<TaskState> {
        self.gateway.call(Inspect { task: self.task.clone(), max_age, wants_log: true }).await
    }

    /// Its state and log once it is over, or after `limit`. `None` if the login or Slurm fails.
    pub async fn await_end(&self, limit: Duration) -> Option<TaskState> {
        const PAUSE: Duration = Duration::from_millis(500);
        let start = Instant::now();
        loop {
            let state = self.state_with_log(PAUSE).await.inspect_err(|error| tracing::debug!("{error:#}")).ok()?;
            if state.is_over || start.elapsed() >= limit {
                return Some(state);
            }
            sleep(PAUSE).await;
        }
    }

    /// Cancels it, unless it `is_ending` and soon has, and removes all that it has in the cluster's storage.
    pub async fn remove(&self, is_ending: bool) -> Result<()> {
        let removed = self.gateway.call(Remove { task: self.task.clone(), is_ending }).await;
        removed.context("cannot end the Slurm job and remove its files")
    }

    /// Sends a file from which the nodes start their VMs. A broken login is waited out for `patience` seconds.
    pub async fn put_vm_file(&self, name: &str, path: &Path, patience: u32) -> Result<()> {
        let mut file = File::open(path).await.with_context(|| format!("cannot read {}", path.display()))?;
        let mut first_failure = None;
        loop {
            let Err(error) = self.try_to_put_vm_file(name, &mut file).await else { return Ok(()) };
            let failing_for = first_failure.get_or_insert_with(Instant::now).elapsed();
            if error.is::<Refusal>() || failing_for.as_secs() >= patience.into() {
                return Err(error.context(format!("cannot send {} to {}", path.display(), self.gateway.destination)));
            }
            tracing::debug!("sending {name} again: {error:#}");
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn try_to_put_vm_file(&self, name: &str, file: &mut File) -> Result<()> {
        file.rewind().await?;
        let size = file.metadata().await?.len();
        let request = PutVmFile { submission: self.task.submission.clone(), name: name.into(), size };
        let mut stream = self.gateway.open(request).await?;
        let sent = tokio::io::copy_buf(&mut BufReader::with_capacity(FILE_PIECE, file.take(size)), &mut stream).await?;
        ensure!(sent == size, "the file has changed while it was being sent");
        let stored: Reply<()> = receive(&mut stream).await?;
        Ok(stored?)
    }

    /// Where its nodes seal their results.
    pub fn results(&self) -> Location {
        Location::Ssh(SshPlace { destination: self.gateway.destination.clone(), path: self.task.results() })
    }
}

/// Such as "Slurm job 12 is pending (Resources), and expected to start at 2027-01-05T09:30:00".
pub(crate) fn describe(state: &TaskState) -> String {
    let Some(queued) = &state.queued else { return "the Slurm job has ended".into() };
    let job = format!("Slurm job {}", queued.id);
    if state.was_requeued {
        return format!("{job} was requeued");
    }
    if state.is_over {
        return format!("{job} has ended as {}", queued.state);
    }
    let mut text = format!("{job} is {}", queued.state.to_lowercase());
    if queued.state == "PENDING" {
        if queued.reason != "None" {
            text += &format!(" ({})", queued.reason);
        }
        text += &match queued.start.as_str() {
            "N/A" | "Unknown" => ", with no expected start yet".into(),
            start => format!(", and expected to start at {start}"),
        };
    }
    text
}

/// What Slurm and the agents have printed for the user, such as that the time limit was reached.
pub(crate) fn remarks(state: &TaskState) -> Vec<String> {
    let is_for_secmpi = |line: &str| line.starts_with("secmpi-") && !line.starts_with("secmpi-agent: ");
    let mut lines = Vec::new();
    for line in state.log.lines().filter(|line| !line.is_empty() && !is_for_secmpi(line)) {
        let line = format!("the cluster says: {line}");
        if lines.len() < MAX_REMARKS && !lines.contains(&line) {
            lines.push(line);
        }
    }
    if state.was_requeued {
        lines.push("Slurm has requeued the job, but secmpi never starts a program twice: submit it again".into());
    }
    lines
}
