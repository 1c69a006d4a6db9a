//! A submitted job on the login node: its directory, and its place in Slurm's queue.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use secmpi_proto::gateway::{Inspect, QueueEntry, Remove, Submit, Submitted, Task, TaskState};
use tokio::sync::RwLock;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::queue::{Queue, is_submission, slurm};
use super::{dependency, vm_files};

/// The states in which a job has no process, and never will have.
const ENDED: [&str; 10] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REVOKED",
    "TIMEOUT",
];
/// The states in which a job has no process, and may yet start.
const WAITING: [&str; 6] = ["PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"];
/// Above the announcements of the largest job.
const MAX_LOG: u64 = 16 << 20;
/// How long a job whose agents are ending may take to complete.
const COMPLETING_LIMIT: Duration = Duration::from_secs(20);
/// How long its files may stay in use after that.
const ENDING_LIMIT: Duration = Duration::from_secs(5);
const ENDING_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Tasks {
    queue: Queue,
    /// Held for writing while `sbatch` runs, so that nobody takes its job for one that has ended. A removal holds it for
    /// reading.
    submitting: RwLock<()>,
}

impl Tasks {
    /// Waits until no submission or removal is half done.
    pub async fn until_idle(&self) {
        drop(self.submitting.write().await);
    }

    pub async fn submit(&self, request: Submit) -> Result<Submitted> {
        let _submitting = self.submitting.write().await;
        ensure_is_ours(&request.submission)?;
        dependency::check(&request.options).await?;
        let submitted = make_directories_and_submit(&request).await;
        // If Slurm has taken the job in spite of an error, that finds no directory and ends at once.
        if submitted.is_err()
            && let Err(error) = remove_tree(&request.submission).await
        {
            tracing::warn!(%error, "cannot remove the directory of a rejected job");
        }
        submitted
    }

    pub async fn inspect(&self, request: Inspect) -> Result<TaskState> {
        drop(self.submitting.read().await);
        let Inspect { task, max_age, wants_log } = request;
        // The marks come before the queue. A job that had started, and is waiting after that, has been requeued.
        let has_started = tokio::fs::try_exists(task.start_mark()).await?;
        let has_restarted = tokio::fs::try_exists(task.restart_mark()).await?;
        let now = Instant::now();
        let state_of = |queued: Option<QueueEntry>| {
            let was_requeued = has_restarted || has_started && is_in(&queued, &WAITING);
            let is_over = was_requeued || queued.is_none() || is_in(&queued, &ENDED);
            TaskState { queued, was_requeued, is_over, log: String::new() }
        };

        let mut state = state_of(self.queue.find(&task, now.checked_sub(max_age).unwrap_or(now)).await?);
        if state.is_over {
            state = state_of(self.queue.find(&task, now).await?);
        }
        if wants_log {
            state.log = spawn_blocking(move || read_log(&task)).await?.context("cannot read the job's log")?;
        }
        Ok(state)
    }

    pub async fn remove(&self, request: Remove) -> Result<()> {
        let _removing = self.submitting.read().await;
        let Remove { task, is_ending } = request;
        ensure_is_ours(&task.submission)?;
        let began = Instant::now();
        let mut queued = self.queue.find(&task, began).await?;
        while is_ending && is_in(&queued, &["RUNNING"]) && began.elapsed() < COMPLETING_LIMIT {
            sleep(ENDING_PAUSE).await;
            queued = self.queue.find(&task, Instant::now()).await?;
        }
        let has_ended = is_in(&queued, &ENDED);
        if let Some(entry) = queued.filter(|_| !has_ended) {
            // With --quiet it is no error if the job has just ended.
            slurm("scancel", ["--quiet", &entry.id]).await?;
        }

        let directory = task.directory();
        remove_tree(&directory).await.with_context(|| format!("cannot remove {}", directory.display()))?;
        // The submission's directory goes with the last task of its array.
        let removed = match vm_files::are_all_that_is_left(&task.submission).await? {
            true => remove_tree(&task.submission).await,
            false => tokio::fs::remove_dir(&task.submission).await,
        };
        match removed {
            Err(error) if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::NotFound) => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", task.submission.display())),
        }
    }
}

fn is_in(queued: &Option<QueueEntry>, states: &[&str]) -> bool {
    queued.as_ref().is_some_and(|entry| states.contains(&entry.state.as_str()))
}

fn ensure_is_ours(submission: &Path) -> Result<()> {
    ensure!(is_submission(submission), "{} is not the directory of a job", submission.display());
    Ok(())
}

async fn make_directories_and_submit(request: &Submit) -> Result<Submitted> {
    let indices = &request.array_indices;
    let indices = if indices.is_empty() { vec![None] } else { indices.iter().copied().map(Some).collect() };
    let submission = request.submission.clone();
    let make_directories = move || {
        indices.into_iter().try_for_each(|array_index| {
            let task = Task { submission: submission.clone(), array_index };
            DirBuilder::new().recursive(true).mode(0o700).create(task.directory())
        })
    };
    let advice = || format!("cannot make {}: name another directory with --storage", request.submission.display());
    spawn_blocking(make_directories).await?.with_context(advice)?;

    let printed = slurm("sbatch", sbatch_arguments(request)?).await?;
    // A site's wrapper may print lines of its own before `ID` or `ID;CLUSTER`.
    let slurm_job = printed.output.lines().last().and_then(|line| line.split(';').next()).unwrap_or_default();
    Ok(Submitted { slurm_job: slurm_job.into(), warnings: printed.errors })
}

fn sbatch_arguments(request: &Submit) -> Result<Vec<String>> {
    let agent = std::env::current_exe()?;
    let agent = agent.to_str().context("the agent's path is not UTF-8")?;
    let submission = request.submission.to_str().context("the storage's path is not UTF-8")?;
    let owner = request.owner.to_string();
    let patience = request.patience.to_string();
    let mut script = vec!["exec", agent, "batch", submission];
    script.extend(request.has_vms.then_some("--vms"));
    script.extend(["--", "--owner", &owner, "--patience", &patience]);
    script.extend(request.ports.iter().flat_map(|ports| ["--ports", ports]));

    let directory = format!("--chdir={submission}");
    // With --wrap before the user's words, sbatch refuses a stray one, which it would otherwise run as a script.
    let mut arguments = vec![format!("--wrap={}", shlex::try_join(script)?), directory.clone()];
    arguments.extend(["--parsable", "--job-name=secmpi", "--output=/dev/null"].map(String::from));
    let first_part = request.options.iter().position(|word| word == ":").unwrap_or(request.options.len());
    arguments.extend_from_slice(&request.options[..first_part]);
    // The job is found by its directory, so no abbreviation among the user's words may replace that.
    arguments.push(directory);
    arguments.extend_from_slice(&request.options[first_part..]);
    Ok(arguments)
}

fn read_log(task: &Task) -> io::Result<String> {
    let mut bytes = Vec::new();
    match File::open(task.log()) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        file => _ = file?.take(MAX_LOG).read_to_end(&mut bytes)?,
    }
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// A job that is ending may still add a file, and NFS keeps one that is open.
async fn remove_tree(directory: &Path) -> io::Result<()> {
    let began = Instant::now();
    loop {
        match tokio::fs::remove_dir_all(directory).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(error) if is_in_use(&error) && began.elapsed() < ENDING_LIMIT => sleep(ENDING_PAUSE).await,
            removed => return removed,
        }
    }
}

fn is_in_use(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::ResourceBusy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn no_directory_is_removed_but_a_jobs() {
        let other = tempfile::tempdir().unwrap();
        let task = Task { submission: other.path().into(), array_index: None };
        std::fs::create_dir(task.directory()).unwrap();
        let refusal = Tasks::default().remove(Remove { task: task.clone(), is_ending: false }).await.unwrap_err();
        assert!(refusal.to_string().contains("is not the directory of a job"));
        assert!(task.directory().exists());
    }
}
