//! The user's jobs as Slurm lists them. One answer of `squeue` serves all who ask, so a large array costs no more.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use secmpi_proto::gateway::{DIRECTORY_PREFIX, QueueEntry, Task};
use tokio::process::Command;
use tokio::sync::Mutex;

/// The ID, the index in an array, the state, the start, the reason, and the working directory.
const FORMAT: &str = "--format=%i|%K|%T|%S|%r|%Z";

/// What one of Slurm's commands has printed, if it succeeded.
pub(super) struct Printed {
    pub output: String,
    pub errors: String,
}

/// Runs one of Slurm's commands, without a shell. If it fails, the error is its own message.
pub(super) async fn slurm(program: &str, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Printed> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null());
    // The user's defaults for these two commands would hide jobs from them.
    for (name, _) in std::env::vars_os() {
        if ["SQUEUE_", "SCANCEL_"].iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes())) {
            command.env_remove(name);
        }
    }
    let advice = || format!("cannot run {program}: it must be in the PATH that `ssh HOST COMMAND` gets");
    let done = command.output().await.with_context(advice)?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    let printed = Printed { output: text(&done.stdout), errors: text(&done.stderr) };
    match (done.status.success(), printed.errors.is_empty()) {
        (true, _) => Ok(printed),
        (false, true) => bail!("{program} has failed: {}", done.status),
        (false, false) => bail!("{}", printed.errors),
    }
}

struct Listing {
    asked_at: Instant,
    text: String,
}

#[derive(Default)]
pub(super) struct Queue {
    listing: Mutex<Option<Listing>>,
}

impl Queue {
    /// The task's entry, from a listing that was asked for no earlier than `since`.
    pub async fn find(&self, task: &Task, since: Instant) -> Result<Option<QueueEntry>> {
        let mut listing = self.listing.lock().await;
        if listing.as_ref().is_none_or(|listing| listing.asked_at < since) {
            let asked_at = Instant::now();
            *listing = Some(Listing { asked_at, text: list_jobs().await? });
        }
        Ok(listing.as_ref().and_then(|listing| entry_of(task, &listing.text)))
    }
}

async fn list_jobs() -> Result<String> {
    let user = format!("--user={}", rustix::process::getuid().as_raw());
    let printed = slurm("squeue", [&user, "--all", "--array", "--states=all", "--noheader", FORMAT]).await?;
    Ok(printed.output)
}

/// The IDs of the user's jobs that secmpi has submitted.
pub(super) async fn jobs_of_secmpi() -> Result<Vec<String>> {
    let id_if_ours = |line: &str| {
        let [id, _, _, _, _, directory] = *Vec::from_iter(line.splitn(6, '|')) else { return None };
        is_submission(Path::new(directory)).then(|| id.to_owned())
    };
    Ok(list_jobs().await?.lines().filter_map(id_if_ours).collect())
}

/// Whether secmpi has made this directory for a job.
pub(super) fn is_submission(directory: &Path) -> bool {
    let name = directory.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(DIRECTORY_PREFIX)
}

fn entry_of(task: &Task, listing: &str) -> Option<QueueEntry> {
    listing.lines().find_map(|line| {
        let [id, index, state, start, reason, directory] = *Vec::from_iter(line.splitn(6, '|')) else { return None };
        let is_this_task = Path::new(directory) == task.submission && index.parse().ok() == task.array_index;
        // A heterogeneous job is listed as `ID+0`, and its ID alone stands for all of its parts.
        let id = id.split('+').next()?;
        is_this_task.then(|| QueueEntry {
            id: id.into(),
            state: state.into(),
            reason: reason.into(),
            start: start.into(),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_is_known_by_its_directory_and_its_index_and_no_other_job_is_taken_for_it() {
        let listing = "7|N/A|RUNNING|now|None|/home/ada\n8_1|1|RUNNING|now|None|/s/a|b\n8_2|2|PENDING|N/A|Resources|/s/a|b\n\
                       9+0|N/A|PENDING|N/A|None|/s/c";
        let id = |submission: &str, array_index| {
            entry_of(&Task { submission: submission.into(), array_index }, listing).map(|entry| entry.id)
        };
        assert_eq!(id("/s/a|b", Some(2)).unwrap(), "8_2");
        assert_eq!(id("/s/c", None).unwrap(), "9");
        assert_eq!([id("/s/a|b", Some(3)), id("/s/a|b", None), id("/s", None)], [None, None, None]);
    }
}
