//! Starting the job's program on the first node, mpirun or a shell, and seeing it end.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use secmpi_proto::control::{Output, PeerRequest, Program, WindowSize};
use secmpi_proto::status::Phase;
use secmpi_sandbox::{Command, Process};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::input::Input;
use super::life::SIGNAL_SPREAD;
use super::member::{Member, Outputs, Started};
use super::state::Job;
use crate::runtime::{reader, writer};

/// How long, after the program ends, output is awaited from others that share its streams.
const LINGER: Duration = Duration::from_secs(2);
const TERMINATED: u8 = 128 + libc::SIGTERM as u8;

pub(crate) async fn start(job: Rc<Job>, program: Program, size: Option<WindowSize>, is_detached: bool) -> Result<()> {
    ensure!(job.running()?.is_first() && job.phase() == Phase::Joined, "the job already has its program");
    job.advance(Phase::Running);
    let started = begin(&job, program, size).await;
    let Ok(Started { process, input, outputs }) = started else {
        job.end(started.as_ref().err().map(|error| format!("{error:#}")));
        job.program.output.push(Output::Exit(1)).await;
        return started.map(drop);
    };
    if is_detached {
        job.program.output.keep_what_was_shown();
    }
    let (process, (input, write)) = (Rc::new(process), Input::new(input, is_detached));
    job.program.process.replace(Some(process.clone()));
    job.program.input.get_or_init(|| input);
    job.spawn(write);
    job.spawn(attend(job.clone(), process, outputs));
    Ok(())
}

async fn begin(job: &Job, program: Program, size: Option<WindowSize>) -> Result<Started> {
    // From here on the other nodes must keep the job too, whatever becomes of the owner.
    let links: Vec<_> = job.links.borrow().values().cloned().collect();
    try_join_all(links.iter().map(async |link| link.call::<()>(&PeerRequest::Start).await.map(drop))).await?;
    let member = job.running()?;
    match (program, size) {
        (Program::Mpirun(arguments), _) => {
            member.start(&member.mpi.mpirun, arguments).await.context("MPI is needed: install it, or give --mpirun")
        }
        (Program::Shell(line), size) => {
            let arguments = line.map(|line| vec!["-c".into(), line]).unwrap_or_default();
            match size {
                Some(size) => start_on_terminal(job, member, arguments, size).await.context("cannot open a terminal"),
                None => member.start(shell(member), arguments).await,
            }
        }
    }
}

fn shell(member: &Member) -> &Path {
    let own = member.mpi.environment.get(OsStr::new("SHELL")).map(Path::new);
    let mut shells =
        own.filter(|shell| shell.to_string_lossy().ends_with("sh")).into_iter().chain([Path::new("/bin/bash")]);
    shells.find(|shell| shell.is_file()).unwrap_or(Path::new("/bin/sh"))
}

async fn start_on_terminal(job: &Job, member: &Member, arguments: Vec<OsString>, size: WindowSize) -> Result<Started> {
    let outer = OwnedFd::from(File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx")?);
    unlockpt(&outer)?;
    let inner = ioctl_tiocgptpeer(&outer, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    if member.user.is_another() {
        fchown(&inner, Some(member.user.uid), None)?;
    }
    let (input, outputs) = (writer(outer.try_clone()?)?, Outputs([Some(reader(outer.try_clone()?)?), None]));
    job.program.terminal.get_or_init(|| outer);
    job.program.resize(size)?;
    let streams = [inner.try_clone()?, inner.try_clone()?, inner];
    let command = Command { terminal: true, ..member.command(shell(member), arguments, streams) };
    Ok(Started { process: member.sandbox.spawn(command).await?, input, outputs })
}

/// The output ends at the latest when the job's processes have been killed, and all of it is read.
async fn attend(job: Rc<Job>, process: Rc<Process>, mut outputs: Outputs) {
    let (is_drained, drained) = oneshot::channel::<()>();
    let drain = async {
        while let Some(piece) = outputs.next().await {
            job.program.output.push(piece).await;
        }
        drop(is_drained);
    };
    let wait = async {
        let code = process.wait().await;
        job.program.process.take();
        if job.phase() < Phase::Ending {
            job.status.send_modify(|status| status.exit = Some(code));
        }
        // The same signal may be on its way to the agent, and then the ranks are owed their grace period.
        if code == TERMINATED {
            sleep(SIGNAL_SPREAD).await;
        }
        let _ = timeout(LINGER, drained).await;
        job.end(None);
        job.until(Phase::Over).await;
        code
    };
    let ((), code) = tokio::join!(drain, wait);
    job.program.output.push(Output::Exit(code)).await;
}
