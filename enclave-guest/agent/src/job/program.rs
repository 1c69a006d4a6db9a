//! The job's program on the first node, mpirun or a shell: starting it, signalling it, and seeing it end.

use std::ffi::OsStr;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use secmpi_node::Event;
use secmpi_node_runtime::Input;
use secmpi_proto::control::Program;
use secmpi_proto::status::Phase;
use secmpi_proto::stdio::{Output, WindowSize};
use secmpi_sandbox::Process;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::Sender;
use tokio::time::sleep;

use super::member::{Member, Outputs, Started};
use super::state::{Job, live_member};
use super::sync;
use super::terminal::Terminal;

/// How often, in the grace period, the sandbox is asked whether a process is left.
const POLL: Duration = Duration::from_millis(50);

pub(crate) async fn start(job: &Rc<Job>, program: Program, size: Option<WindowSize>, input: Input) -> Result<()> {
    let Started { process, input: stdin, outputs } = spawn(job, program, size).await?;
    let process = Rc::new(process);
    job.local.program.replace(Some(process.clone()));
    job.spawn("program's input", feed(input, stdin));
    job.spawn("program", attend(job.clone(), process, outputs));
    Ok(())
}

async fn spawn(job: &Job, program: Program, size: Option<WindowSize>) -> Result<Started> {
    let member = live_member(job)?;
    let line = match program {
        Program::Mpirun(arguments) => {
            let started = member.start(&member.mpi.mpirun, arguments).await;
            return started
                .context("cannot start mpirun: install MPI on the nodes, or give --mpirun the path of its launcher");
        }
        Program::Shell(line) => line,
    };
    sync::begin(job).await?;
    let arguments = line.map(|line| vec!["-c".into(), line]).unwrap_or_default();
    let Some(size) = size else { return member.start(shell(member), arguments).await };
    let terminal = Terminal::open(size)?;
    job.local.terminal.get_or_init(|| terminal).start(member, shell(member), arguments, None).await
}

/// The owner's shell if this node has it, and else bash or sh.
fn shell(member: &Member) -> &Path {
    let owners = member.mpi.environment.get(OsStr::new("SHELL")).map(Path::new);
    let owners = owners.filter(|shell| shell.to_string_lossy().ends_with("sh"));
    let mut shells = owners.into_iter().chain([Path::new("/bin/bash")]);
    shells.find(|shell| shell.is_file()).unwrap_or(Path::new("/bin/sh"))
}

async fn feed(mut input: Input, mut stdin: Sender) -> Result<()> {
    while let Some(data) = input.next().await {
        stdin.write_all(&data).await?;
    }
    Ok(())
}

/// The output ends at the latest when the job's processes have been killed, and all of it is kept.
async fn attend(job: Rc<Job>, process: Rc<Process>, mut outputs: Outputs) -> Result<()> {
    let drain = async {
        while let Some(piece) = outputs.next().await {
            job.write_output(piece).await;
        }
        job.handle(Event::OutputClosed);
    };
    let wait = async {
        let code = process.wait().await;
        tracing::info!(code, "the program has exited");
        job.local.program.take();
        sync::finish(&job).await;
        job.handle(Event::ProgramExited(code));
        job.until(Phase::Over).await;
        code
    };
    let ((), code) = tokio::join!(drain, wait);
    job.write_output(Output::Exit(code)).await;
    Ok(())
}

/// Signals the program's process group, as a terminal would.
pub(crate) fn signal(job: &Job, number: i32) {
    if let Some(process) = &*job.local.program.borrow() {
        process.signal_group(number);
    }
}

pub(crate) fn resize(job: &Job, size: WindowSize) -> Result<()> {
    job.local.terminal.get().context("the program has no terminal")?.resize(size)
}

/// Returns when the job's processes have ended by themselves. The guard keeps launchers from acting on the signal.
pub(crate) async fn terminate(job: &Job, is_signalled: bool) -> Result<()> {
    let sandbox = &job.local.member()?.sandbox;
    if !is_signalled && let Err(error) = sandbox.signal_all(libc::SIGTERM, &[]).await {
        tracing::warn!(%error, "cannot signal the job's processes");
    }
    // An interactive shell ignores `SIGTERM`.
    if job.local.terminal.get().is_some() {
        signal(job, libc::SIGHUP);
    }
    while !sandbox.is_empty().await {
        sleep(POLL).await;
    }
    Ok(())
}
