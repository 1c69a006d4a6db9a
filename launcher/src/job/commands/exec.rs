//! `secmpi exec`: running a command inside a job's sandbox, such as a debugger.

use std::ffi::OsString;
use std::future::pending;
use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::{Context, Result};
use secmpi_proto::control::{Exec, ExecInput};
use secmpi_proto::frame::{receive, send};
use secmpi_proto::status::status_of_signal;
use secmpi_proto::stdio::{Input, Output};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Mutex;

use crate::console::{self, RawMode};
use crate::job::lookup::find_started;
use crate::job::reach::Job;
use crate::job::returning::with_node;
use crate::job::signals::Signals;
use crate::job::{attesting, input, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The job's ID, or its first few characters [default: your job, if you have only one]
    job: Option<String>,
    /// Run the command on this node, by the name that `secmpi status JOB` shows [default: the first node]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// The program and its arguments. They are passed as they are, without a shell
    #[arg(value_name = "COMMAND", last = true, required = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let record = find_started(args.job.as_deref())?;
    let node = match &args.node {
        None => 0,
        Some(wanted) => {
            let names = record.names();
            let found = names.iter().position(|name| name == wanted);
            found.with_context(|| format!("the job has no node {wanted}; its nodes are {}", names.join(", ")))?
        }
    };
    with_node(record, node, async |job| {
        attesting::require_all(&job).await?;
        converse(&job, args.command).await.context(job.name(0).to_owned())
    })
}

/// Returns the command's exit status.
async fn converse(job: &Job, command: Vec<OsString>) -> Result<u8> {
    let terminal = console::window_size();
    let stream = job.open(0, Exec { command, terminal, terminal_type: std::env::var_os("TERM") }).await?;
    let mut signals = Signals::new()?;
    let _raw_mode = terminal.map(|_| RawMode::enter()).transpose()?;
    let (from_node, to_node) = tokio::io::split(stream);
    let to_node = Mutex::new(to_node);

    let mut interrupts = 0;
    let (unsent, mut to_send) = tokio::sync::mpsc::unbounded_channel();
    let take_signals = async {
        loop {
            let number = signals.next().await;
            let message = match number {
                libc::SIGWINCH => console::window_size().filter(|_| terminal.is_some()).map(ExecInput::Resize),
                libc::SIGUSR1 | libc::SIGUSR2 => Some(ExecInput::Signal(number)),
                // The first is for the command, so that strace can print its summary. A second one leaves.
                libc::SIGINT if interrupts == 0 => {
                    interrupts += 1;
                    Some(ExecInput::Signal(number))
                }
                _ => return status_of_signal(number),
            };
            message.into_iter().for_each(|message| unsent.send(message).expect("the receiver outlives this future"));
        }
    };
    // Apart from the above, since this may have to wait behind input that the command does not read.
    let send_signals = async {
        while let Some(message) = to_send.recv().await
            && send(&mut *to_node.lock().await, &message).await.is_ok()
        {}
        pending().await
    };
    tokio::select! {
        code = show_output(job, from_node) => code,
        Err(error) = carry_input(&to_node) => Err(error),
        code = take_signals => Ok(code),
        never = send_signals => never,
    }
}

async fn show_output(job: &Job, mut from_node: impl AsyncRead + Unpin) -> Result<u8> {
    loop {
        let piece = receive(&mut from_node).await;
        let written = match piece.map_err(|_| job.loss_after(0, "the job ended before the command did"))? {
            Output::Stdout(data) => output::write(tokio::io::stdout(), &data.0).await,
            Output::Stderr(data) => output::write(tokio::io::stderr(), &data.0).await,
            Output::Exit(code) => return Ok(code),
        };
        match written {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(status_of_signal(libc::SIGPIPE)),
            written => written.context("cannot write the command's output")?,
        }
    }
}

/// It is no error if the command ends before its input does.
async fn carry_input(to_node: &Mutex<impl AsyncWrite + Unpin>) -> Result<()> {
    loop {
        let next = input::next().await?;
        let is_last = matches!(next, Input::End);
        let is_sent = send(&mut *to_node.lock().await, &ExecInput::Input(next)).await.is_ok();
        if is_last || !is_sent {
            return Ok(());
        }
    }
}
