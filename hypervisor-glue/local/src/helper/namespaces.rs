//! Making namespaces, and carrying the rights in them across `exec`.

use std::{fs, io};

use anyhow::{Context, Result};
use rustix::process::{Pid, getegid, geteuid};
use rustix::thread::{self, CapabilitySet, UnshareFlags};

const NO_USER_NAMESPACES: &str = "this system does not let you make namespaces. Its administrator can allow them \
    with the sysctls user.max_user_namespaces=15000, kernel.unprivileged_userns_clone=1 (Debian) and \
    kernel.apparmor_restrict_unprivileged_userns=0 (Ubuntu); a container needs --privileged";

/// Moves this process to an empty network that it may configure.
pub fn isolate_network() -> Result<()> {
    // Root does without a user namespace, in which it would lose its access to other users' files.
    if unshare(UnshareFlags::NEWNET).is_ok() {
        return Ok(());
    }
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let as_user = || -> io::Result<()> {
        unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNET)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))
    };
    as_user().context(NO_USER_NAMESPACES)
}

fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe, and no caller asks for that.
    Ok(unsafe { thread::unshare_unsafe(flags) }?)
}

/// Like `fork`, but the child, which gets `None`, is the first process of a new node.
pub fn fork_node() -> io::Result<Option<Pid>> {
    let flags = libc::CLONE_NEWNET | libc::CLONE_NEWUTS | libc::CLONE_NEWIPC | libc::CLONE_NEWPID | libc::CLONE_NEWNS;
    // SAFETY: without a new stack `clone` acts as `fork`. This program has one thread, so the child inherits no lock.
    match unsafe {
        libc::syscall(libc::SYS_clone, libc::c_long::from(flags | libc::SIGCHLD), 0usize, 0usize, 0usize, 0usize)
    } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid as i32)),
    }
}

/// Lets the programs that this process starts administer its namespaces, although they do not run as root.
pub fn pass_on_rights() -> io::Result<()> {
    let rights = [CapabilitySet::NET_ADMIN, CapabilitySet::NET_RAW, CapabilitySet::SYS_ADMIN];
    let mut sets = thread::capabilities(None)?;
    sets.inheritable.extend(rights);
    thread::set_capabilities(None, sets)?;
    Ok(rights.into_iter().try_for_each(|right| thread::configure_capability_in_ambient_set(right, true))?)
}
