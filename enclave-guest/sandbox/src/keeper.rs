//! The life of the keeper, which starts init and clears up after it.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::ExitCode;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, WaitOptions, WaitStatus, geteuid, getpid, set_child_subreaper, waitpid};
use rustix::stdio::stdin;

use crate::init::{NO_FRESH_PROC, live};
use crate::message::{self, RawPath};
use crate::plan::Plan;
use crate::spec::Isolation;
use crate::user::User;
use crate::{automounts, directory, processes, spawn};

/// What the host program runs, before it starts any thread, when its first argument is [`crate::INIT_VERB`].
pub fn init() -> ExitCode {
    let Ok((plan, _)) = message::receive::<Plan>(stdin()) else {
        eprintln!("this command is only for secmpi's own use");
        return ExitCode::FAILURE;
    };
    let mut made = Vec::new();
    let result = prepare().and_then(|()| directory::make(&plan, &mut made)).and_then(|()| keep(&plan));
    processes::kill_all(spawn::reap);
    let failures = made.into_iter().filter(|path| directory::erase(path).is_err()).count();
    if let Err(error) = result {
        message::send_failure(stdin(), &error);
    }
    if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn prepare() -> Result<()> {
    // Whoever ends the host program by its name must not end the keeper with it.
    rustix::thread::set_name(c"secmpi-keeper")?;
    spawn::restore_signal_actions();
    set_child_subreaper(Some(getpid()))?;
    rustix::process::umask(rustix::fs::Mode::from_bits_truncate(0o022));
    // What the host program inherited might be a socket to anywhere.
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let inherited: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).filter(|fd| *fd > 2).collect();
    for descriptor in inherited {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { libc::close(descriptor) };
    }
    Ok(std::env::set_current_dir("/")?)
}

fn keep(plan: &Plan) -> Result<()> {
    let namespaces = libc::CLONE_NEWUSER | libc::CLONE_NEWNS | libc::CLONE_NEWIPC;
    let (_mounts, first_try) = match plan.isolation {
        Isolation::Bare => (Vec::new(), 0),
        _ => (automounts::hold(plan)?, namespaces | libc::CLONE_NEWPID),
    };
    let mut status = run_init(plan, first_try)?;
    if status.exit_status() == Some(NO_FRESH_PROC) {
        status = run_init(plan, namespaces)?;
    }
    match status.terminating_signal() {
        Some(signal) => bail!("the first process of the job's sandbox was killed by signal {signal}"),
        None => Ok(()),
    }
}

fn run_init(plan: &Plan, namespaces: i32) -> Result<WaitStatus> {
    let (to_init, to_keeper) = message::pair()?;
    // SAFETY: without a new stack this is `fork`, and this process has one thread.
    let pid = unsafe {
        libc::syscall(libc::SYS_clone, libc::c_long::from(namespaces | libc::SIGCHLD), 0usize, 0usize, 0usize, 0usize)
    };
    if pid < 0 {
        return Err(io::Error::last_os_error()).context("cannot make the job's namespaces");
    }
    let Some(pid) = Pid::from_raw(pid as i32) else {
        drop(to_init);
        live(plan, &to_keeper)
    };
    drop(to_keeper);
    release(plan, &to_init)?;
    Ok(waitpid(Some(pid), WaitOptions::empty())?.context("init has vanished")?.1)
}

fn release(plan: &Plan, init: &OwnedFd) -> Result<()> {
    let (process, _) = message::receive::<RawPath>(init)?;
    if plan.isolation != Isolation::Bare {
        map_ids(&process, &plan.user).context("cannot map the user into a user namespace")?;
    }
    Ok(message::send(init, &(), &[])?)
}

/// Every ID stays what it is. Root can map all of them, and any other user only its own.
fn map_ids(process: &Path, user: &User) -> io::Result<()> {
    if !geteuid().is_root() {
        fs::write(process.join("setgroups"), "deny")?;
        fs::write(process.join("gid_map"), format!("{0} {0} 1", user.gid))?;
        return fs::write(process.join("uid_map"), format!("{0} {0} 1", user.uid));
    }
    for name in ["gid_map", "uid_map"] {
        let own = fs::read_to_string(Path::new("/proc/self").join(name))?;
        let numbers: Vec<_> = own.split_whitespace().collect();
        let same: String = numbers.chunks_exact(3).map(|range| format!("{0} {0} {1}\n", range[0], range[2])).collect();
        fs::write(process.join(name), same)?;
    }
    Ok(())
}
