//! Init's children: starting them clean, and telling of their end.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Condvar, Mutex, MutexGuard};

use anyhow::{Context, Result};
use rustix::fs::{Access, Mode, access};
use rustix::process::{Signal, WaitOptions, wait};

use crate::limits::Limits;
use crate::message::{self, Program, Reply};

/// The socket that each child's status goes to. It is locked during a start, so that no status is taken too early.
static CHILDREN: Mutex<BTreeMap<i32, OwnedFd>> = Mutex::new(BTreeMap::new());
static REAPED: Condvar = Condvar::new();

fn children() -> MutexGuard<'static, BTreeMap<i32, OwnedFd>> {
    CHILDREN.lock().expect("nothing panics while it holds the table")
}

/// Blocks every signal, or none. It may run between `fork` and `exec`.
pub(crate) fn block_signals(all: bool) {
    // SAFETY: the set is filled in before it is read.
    unsafe {
        let mut set = std::mem::zeroed();
        if all {
            libc::sigfillset(&mut set)
        } else {
            libc::sigemptyset(&mut set)
        };
        libc::sigprocmask(libc::SIG_SETMASK, &set, std::ptr::null_mut());
    }
}

/// Whoever started the host program may have ignored some. It may run between `fork` and `exec`.
pub(crate) fn restore_signal_actions() {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the default action installs no code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// Sends `caller` the process's ID now, and its status when it ends.
pub(crate) fn start(
    program: Program,
    streams: [OwnedFd; 3],
    limits: Limits,
    file_limit: Option<u64>,
    caller: &OwnedFd,
) -> Result<i32> {
    let Program { name, arguments, environment, directory, umask, terminal } = program;
    access(&*directory, Access::EXEC_OK).with_context(|| format!("cannot enter {}", directory.display()))?;
    let [stdin, stdout, stderr] = streams;
    let mut command = Command::new(&name);
    command.args(arguments).env_clear().envs(environment).current_dir(&*directory);
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    let prepare = move || {
        rustix::process::setsid()?;
        if terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        rustix::process::umask(Mode::from_bits_truncate(umask));
        limits.apply(file_limit)?;
        // For when init and the keeper are killed together, where there is no PID namespace.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        restore_signal_actions();
        block_signals(false);
        Ok(())
    };
    // SAFETY: `prepare` only makes system calls.
    unsafe { command.pre_exec(prepare) };
    let (caller, mut children) = (caller.try_clone()?, children());
    let pid = command.spawn().with_context(|| format!("cannot run {}", name.display()))?.id() as i32;
    drop(command);
    let _ = message::send(&caller, &Reply::Ok(pid), &[]);
    children.insert(pid, caller);
    Ok(pid)
}

/// The thread that started a child must call this, since the child dies with that thread.
pub(crate) fn outlive(pid: i32) {
    drop(REAPED.wait_while(children(), |children| children.contains_key(&pid)));
}

/// Collects the children that have ended, adopted ones too.
pub(crate) fn reap() {
    let mut children = children();
    while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
        if let Some(caller) = children.remove(&pid.as_raw_pid()) {
            let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
            let _ = message::send(caller, &(code.unwrap_or(1) as u8), &[]);
            REAPED.notify_all();
        }
    }
}

pub(crate) fn reap_forever() {
    loop {
        // SAFETY: the set is filled in before it is read. The signal is blocked in every thread.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            libc::sigaddset(&mut set, libc::SIGCHLD);
            libc::sigwaitinfo(&set, std::ptr::null_mut());
        }
        reap();
    }
}
