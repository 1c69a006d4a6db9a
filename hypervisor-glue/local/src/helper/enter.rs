//! Runs a program in a node, and stands in for it: joining a PID namespace takes effect only in a child.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::{env, io, ptr};

use anyhow::{Context, Result};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::namespaces;

const FORWARDED: [libc::c_int; 6] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2];

/// Runs `program` in the namespaces of process `pid`, and ends as it does.
pub fn run(pid: u32, admin: bool, program: &OsStr, args: &[OsString]) -> Result<ExitCode> {
    let directory = env::current_dir().context("cannot find the working directory")?;
    join(pid).context("cannot enter a local node; it may have been stopped")?;
    env::set_current_dir(&directory)
        .with_context(|| format!("local nodes cannot see {}; start from another directory", directory.display()))?;
    if admin {
        namespaces::pass_on_rights()?;
    }
    let awaited = signal_set(FORWARDED.into_iter().chain([libc::SIGCHLD]));
    set_mask(&awaited);
    let mut command = Command::new(program);
    // SAFETY: the closure only makes system calls, and this program has one thread.
    unsafe {
        command.args(args).pre_exec(|| {
            set_mask(&signal_set([]));
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        })
    };
    let child = command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
    // Whoever is at the other end of a pipe must notice when the program closes it.
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(mirror(forward_signals(child, &awaited)?))
}

fn join(pid: u32) -> io::Result<()> {
    let mut foreign = Vec::new();
    // The user namespace comes first: it grants the right to join the others.
    for kind in ["user", "net", "uts", "ipc", "pid", "mnt"] {
        let path = format!("/proc/{pid}/ns/{kind}");
        if fs::read_link(&path)? != fs::read_link(format!("/proc/self/ns/{kind}"))? {
            foreign.push(File::open(path)?);
        }
    }
    Ok(foreign.iter().try_for_each(|file| rustix::thread::move_into_link_name_space(file.as_fd(), None))?)
}

fn forward_signals(mut child: Child, awaited: &libc::sigset_t) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
        // SAFETY: both pointers are valid, all zeros is a valid `siginfo_t`, and the unreaped child still owns its ID.
        unsafe {
            let signal = libc::sigwaitinfo(awaited, info.as_mut_ptr());
            // A terminal signals the whole process group, so the program already has those.
            if FORWARDED.contains(&signal) && info.assume_init().si_code != libc::SI_KERNEL {
                libc::kill(child.id() as libc::pid_t, signal);
            }
        }
    }
}

fn mirror(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else { return ExitCode::from(status.code().unwrap_or(1) as u8) };
    // The core dump that matters is the program's.
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    set_mask(&signal_set([]));
    // SAFETY: restoring a signal's default action and raising it touch no memory.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    ExitCode::from(128 + signal as u8)
}

fn signal_set(signals: impl IntoIterator<Item = libc::c_int>) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: `sigemptyset` initialises the set that the other calls use.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}

fn set_mask(blocked: &libc::sigset_t) {
    // SAFETY: the set is initialised, and the old mask is not asked for.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, blocked, ptr::null_mut()) };
}
