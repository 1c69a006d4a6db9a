//! What a command that detaches leaves to a process of its own.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use super::reach::Job;

/// Runs `secmpi VERB JOB`, which outlives this command's terminal. Returns its process ID.
pub(super) fn start(verb: &str, job: &Job, input: Stdio) -> io::Result<u32> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args([verb, &job.record.admission.job.to_string()]);
    Ok(command.stdin(input).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn()?.id())
}
