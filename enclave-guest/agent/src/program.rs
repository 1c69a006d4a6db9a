//! The job's program on the first node: mpirun or a shell, with its terminal or its kept output.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use secmpi_channel::{Stream, send};
use secmpi_proto::control::{self, Bytes, Output, WindowSize};
use tokio::process::Command;
use tokio::sync::watch;

use crate::job::{Job, Member};
use crate::process::{self, Running};

/// A detached job's output is kept in memory. Beyond this much, the oldest goes.
const MAX_KEPT: usize = 256 << 20;

#[derive(Default)]
pub(crate) struct Program {
    started: Cell<bool>,
    /// Its process group, while it runs.
    group: Cell<Option<Pid>>,
    terminal: RefCell<Option<OwnedFd>>,
    kept: watch::Sender<Kept>,
}

#[derive(Default)]
struct Kept {
    pieces: VecDeque<Output>,
    /// The number of pieces that were dropped from the front.
    dropped: usize,
    bytes: usize,
}

impl Kept {
    fn push(&mut self, piece: Output, limit: usize) {
        let size = |piece: &Output| match piece {
            Output::Stdout(data) | Output::Stderr(data) => size_of::<Output>() + data.0.len(),
            Output::Exit(_) => 0,
        };
        self.bytes += size(&piece);
        self.pieces.push_back(piece);
        while self.bytes > limit
            && let Some(oldest) = self.pieces.pop_front()
        {
            self.bytes -= size(&oldest);
            self.dropped += 1;
        }
    }

    /// The piece for a reader at `position`, which moves on.
    fn read(&self, position: &mut usize) -> Option<Output> {
        if *position < self.dropped {
            *position = self.dropped;
            let note = format!("secmpi: earlier output is lost: a job keeps its last {} MiB\n", MAX_KEPT >> 20);
            return Some(Output::Stderr(Bytes(note.into())));
        }
        self.pieces.get(*position - self.dropped).cloned().inspect(|_| *position += 1)
    }
}

fn command(member: &Member, program: control::Program) -> Command {
    let (path, arguments) = match program {
        control::Program::Mpirun(arguments) => (member.open_mpi.mpirun.as_path(), arguments),
        control::Program::Shell(line) => {
            let own = member.launcher.environment.get(OsStr::new("SHELL")).map(Path::new);
            let mut shells =
                own.filter(|shell| shell.to_string_lossy().ends_with("sh")).into_iter().chain([Path::new("/bin/bash")]);
            let shell = shells.find(|shell| shell.is_file()).unwrap_or(Path::new("/bin/sh"));
            (shell, line.map(|line| vec!["-c".into(), line]).unwrap_or_default())
        }
    };
    let mut command = member.launcher.command(path);
    command.args(arguments);
    command
}

pub(crate) fn start(job: &Job, program: control::Program, terminal: Option<WindowSize>) -> Result<Running> {
    let is_mpirun = matches!(program, control::Program::Mpirun(_));
    let mut command = command(job.running()?, program);
    ensure!(!job.program.started.replace(true), "the job already has its program");
    let running = match terminal {
        Some(size) => start_on_terminal(job, command, size).context("cannot open a terminal")?,
        None if is_mpirun => {
            Running::piped(&mut command).context("Open MPI is needed: install it, or give --mpirun")?
        }
        None => Running::piped(&mut command)?,
    };
    job.program.group.set(running.child.id().and_then(|id| Pid::from_raw(id as i32)));
    Ok(running)
}

fn start_on_terminal(job: &Job, mut command: Command, size: WindowSize) -> Result<Running> {
    let outer = OwnedFd::from(File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx")?);
    unlockpt(&outer)?;
    let inner = ioctl_tiocgptpeer(&outer, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    if job.user.is_another() {
        fchown(&inner, Some(job.user.uid), None)?;
    }
    job.program.terminal.replace(Some(outer.try_clone()?));
    job.program.resize(size)?;
    command.stdin(inner.try_clone()?).stdout(inner.try_clone()?).stderr(inner);
    // SAFETY: this only makes a system call.
    unsafe { command.pre_exec(|| Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)) };
    Running::on_terminal(process::spawn(&mut command)?, &outer)
}

fn record_exit(job: &Job, code: u8) {
    job.program.group.set(None);
    job.status.send_modify(|status| status.exit = Some(code));
}

pub(crate) async fn run_attached(job: Rc<Job>, running: Running, stream: Stream) -> Result<()> {
    let code = running.relay(stream).await;
    record_exit(&job, *code.as_ref().unwrap_or(&1));
    code.map(drop)
}

pub(crate) fn start_detached(job: &Rc<Job>, program: control::Program) -> Result<()> {
    let (job, mut running) = (job.clone(), start(job, program, None)?);
    running.stdin = None;
    tokio::task::spawn_local(async move {
        loop {
            let next = running.next().await;
            let exit = if let Output::Exit(code) = next { Some(code) } else { None };
            job.program.kept.send_modify(|kept| kept.push(next, MAX_KEPT));
            if let Some(code) = exit {
                return record_exit(&job, code);
            }
        }
    });
    Ok(())
}

impl Program {
    /// Signals its group, as a terminal would. A program that has ended ignores it.
    pub fn signal(&self, number: i32) -> Result<()> {
        let signal = Signal::from_named_raw(number).context("there is no such signal")?;
        let _ = self.group.get().map(|group| kill_process_group(group, signal));
        Ok(())
    }

    pub fn resize(&self, size: WindowSize) -> Result<()> {
        let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(tcsetwinsize(self.terminal.borrow().as_ref().context("the program has no terminal")?, size)?)
    }

    /// Sends the kept output, and whatever follows it, up to the exit status.
    pub async fn follow(&self, stream: &mut Stream) -> Result<()> {
        let (mut kept, mut position) = (self.kept.subscribe(), 0);
        loop {
            let next = kept.borrow_and_update().read(&mut position);
            match next {
                Some(exit @ Output::Exit(_)) => return Ok(send(stream, &exit).await?),
                Some(piece) => send(stream, &piece).await?,
                None => kept.changed().await?,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_beyond_the_limit_drops_the_oldest_and_says_so() {
        let mut kept = Kept::default();
        for byte in 0..3 {
            kept.push(Output::Stdout(Bytes(vec![byte; 1000])), 2500);
        }
        let mut position = 0;
        let read: Vec<_> = std::iter::from_fn(|| kept.read(&mut position)).collect();
        assert!(
            matches!(&read[..], [Output::Stderr(_), Output::Stdout(a), Output::Stdout(b)] if a.0[0] == 1 && b.0[0] == 2)
        );
    }
}
