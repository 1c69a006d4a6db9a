//! The process that waits for a submission in the background. It is the submitting command, run again.

use std::ffi::OsString;
use std::fs::File;
use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use secmpi_proto::frame;
use secmpi_wire::JobId;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;

use super::record::Submission;
use super::warnings;
use crate::job::credentials;

/// Holds the submission's directory, and tells the command to wait for that instead of submitting again.
const VARIABLE: &str = "SECMPI_SUBMISSION";
const READY: &str = "ready\n";

#[derive(Serialize, Deserialize)]
struct Invocation {
    arguments: Vec<OsString>,
    directory: OsString,
    /// Without the variables that look like credentials, which are never written to a disk.
    environment: Vec<(OsString, OsString)>,
}

/// This command, as [`Submission::invocation`] holds it.
pub(super) fn this_invocation() -> Result<Vec<u8>> {
    Ok(frame::encode(&Invocation {
        arguments: std::env::args_os().skip(1).collect(),
        directory: std::env::current_dir()?.into(),
        environment: std::env::vars_os().filter(|variable| !belongs_to_this_login(variable)).collect(),
    }))
}

/// Such variables are taken from the command that starts the background process.
fn belongs_to_this_login((name, value): &(OsString, OsString)) -> bool {
    let name = name.to_string_lossy();
    let leads_to_a_key = name.starts_with("SSH_") || name.starts_with("KRB5");
    leads_to_a_key || credentials::looks_like_a_credential(&name, &value.to_string_lossy())
}

/// The submission that this process is to wait for, if it is such a background process.
pub(super) fn awaited_submission() -> Option<PathBuf> {
    std::env::var_os(VARIABLE).map(PathBuf::from)
}

/// Returns the process's ID once it has taken over this command's login, and every task that nobody waits for.
pub(super) async fn start(submission: &Submission) -> Result<u32> {
    let encoded = &submission.invocation;
    let invocation: Invocation = frame::read(&mut &encoded[..], encoded.len())?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(invocation.arguments).current_dir(&invocation.directory);
    command.env_clear().envs(invocation.environment).envs(std::env::vars_os().filter(belongs_to_this_login));
    command.env(VARIABLE, &submission.allocation.task.submission);
    let input = if std::io::stdin().is_terminal() { Stdio::null() } else { Stdio::inherit() };
    command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped());
    // SAFETY: between fork and exec, the closure only makes a system call.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };

    let spawned = tokio::process::Command::from(command).spawn();
    let mut process = spawned.with_context(|| format!("cannot start secmpi in {}", invocation.directory.display()))?;
    let id = process.id().expect("it has not been waited for");
    let mut output = process.stdout.take().expect("it was asked for");
    let mut errors = process.stderr.take().expect("it was asked for");
    let mut printed = String::new();
    let mut said = String::new();
    tokio::try_join!(output.read_to_string(&mut printed), errors.read_to_string(&mut said))?;
    ensure!(printed == READY, "no process can wait for the job: {}", said.replace("secmpi: ", "").trim());
    Ok(id)
}

/// Tells the command that started this process that it may exit. From then on, messages are kept for these jobs.
pub(super) fn report_ready(jobs: &[JobId]) -> Result<()> {
    let log = warnings::create(jobs)?;
    crate::console::print(READY)?;
    let null = File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(log.as_ref().unwrap_or(&null))?;
    Ok(())
}
