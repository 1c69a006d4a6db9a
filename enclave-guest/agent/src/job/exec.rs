//! `secmpi exec`: a command of the owner's that runs beside the program, in the job's sandbox.

use std::future::pending;
use std::time::Duration;

use anyhow::{Context, Result};
use secmpi_proto::control::{Exec, ExecInput};
use secmpi_proto::frame::{receive, send};
use secmpi_proto::status::Phase;
use secmpi_proto::stdio::Output;
use secmpi_sandbox::Process;
use secmpi_session::{Stream, accept_call};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::unix::pipe::Sender;
use tokio::time::sleep;

use super::member::{Outputs, Started};
use super::state::{Job, live_member};
use super::stdin::Stdin;
use super::terminal::Terminal;

/// How long a command gets to end after `SIGHUP`. A debugger takes its breakpoints out of the rank in that time.
const HANG_UP_LIMIT: Duration = Duration::from_secs(1);
/// Once the command has exited, a pause this long ends its output. A process that it left behind may hold the streams.
const QUIET_LIMIT: Duration = Duration::from_millis(200);

/// The command gets `SIGHUP` when its owner leaves, as under ssh.
struct HangUpOnDrop(Process);

impl Drop for HangUpOnDrop {
    fn drop(&mut self) {
        self.0.signal_group(libc::SIGHUP);
        // A stopped process acts on the signal only once it goes on.
        self.0.signal_group(libc::SIGCONT);
    }
}

pub(crate) async fn serve(job: &Job, request: Exec, mut stream: Stream) -> Result<()> {
    let started = start(job, request).await;
    let (started, terminal) = accept_call::<Exec, _>(&mut stream, started).await?;
    let process = HangUpOnDrop(started.process);
    tracing::info!(pid = process.0.id(), "a command of `secmpi exec` has started");

    let (from_owner, to_owner) = tokio::io::split(stream);
    tokio::select! {
        result = send_output(&process.0, started.outputs, to_owner) => result,
        result = take_input(&process.0, started.input, terminal.as_ref(), from_owner) => result,
        result = end_with_the_job(job, &process.0) => result,
    }
}

async fn start(job: &Job, request: Exec) -> Result<(Started, Option<Terminal>)> {
    let (program, arguments) = request.command.split_first().context("name the command to run")?;
    job.admit_exec()?;
    let member = live_member(job)?;
    let terminal = request.terminal.map(Terminal::open).transpose()?;
    let started = match &terminal {
        Some(terminal) => terminal.start(member, program, arguments.into(), request.terminal_type).await?,
        None => member.start(program, arguments.into()).await?,
    };
    Ok((started, terminal))
}

async fn send_output(process: &Process, mut outputs: Outputs, mut to_owner: impl AsyncWrite + Unpin) -> Result<()> {
    loop {
        let has_gone_quiet = async {
            process.wait().await;
            sleep(QUIET_LIMIT).await;
        };
        let piece = tokio::select! {
            biased;
            piece = outputs.next() => piece,
            () = has_gone_quiet => None,
        };
        let Some(piece) = piece else { break };
        send(&mut to_owner, &piece).await?;
    }
    let code = process.wait().await;
    tracing::info!(pid = process.id(), code, "a command of `secmpi exec` has exited");
    Ok(send(&mut to_owner, &Output::Exit(code)).await?)
}

/// Returns only when the owner has left.
async fn take_input(
    process: &Process,
    stdin: Sender,
    terminal: Option<&Terminal>,
    mut from_owner: impl AsyncRead + Unpin,
) -> Result<()> {
    let mut stdin = Stdin::new(stdin);
    loop {
        match receive(&mut from_owner).await? {
            ExecInput::Input(input) => stdin.take(input).await,
            ExecInput::Signal(number) => process.signal_group(number),
            ExecInput::Resize(size) => terminal.context("the command has no terminal")?.resize(size)?,
        }
    }
}

/// The grace period lasts until the sandbox is empty, and a command must not prolong it. This never returns.
async fn end_with_the_job(job: &Job, process: &Process) -> Result<()> {
    job.until(Phase::Stopping).await;
    process.signal_group(libc::SIGHUP);
    sleep(HANG_UP_LIMIT).await;
    process.signal_group(libc::SIGKILL);
    pending().await
}
