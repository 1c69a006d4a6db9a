//! What init and the job may do beyond an ordinary user.

use anyhow::Result;
use rustix::thread::{
    CapabilitySet as Set, CapabilitySets, capabilities, remove_capability_from_bounding_set, set_capabilities,
    set_keep_capabilities,
};

use crate::user::User;

/// What a job of root's keeps: its power over files and its own processes, and none over mounts, devices or networks.
const ROOT_KEEPS: Set = Set::CHOWN
    .union(Set::DAC_OVERRIDE)
    .union(Set::FOWNER)
    .union(Set::FSETID)
    .union(Set::SETFCAP)
    .union(Set::SETUID)
    .union(Set::SETGID)
    .union(Set::KILL)
    .union(Set::IPC_LOCK)
    .union(Set::NET_BIND_SERVICE)
    // `ping` does not start without it. The filter on sockets and the namespace still hold.
    .union(Set::NET_RAW);

fn keep_only(wanted: Set) -> Result<()> {
    let kept = capabilities(None)?.permitted & wanted;
    Ok(set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: Set::empty() })?)
}

/// Becomes the user, but keeps the capabilities that building the sandbox takes.
pub(crate) fn become_user(user: &User) -> Result<()> {
    set_keep_capabilities(true)?;
    user.assume()?;
    keep_only(Set::all())
}

/// Seccomp and Landlock ask for this promise from a process that is not an administrator.
pub(crate) fn allow_filters() -> Result<()> {
    if !capabilities(None)?.effective.contains(Set::SYS_ADMIN) {
        rustix::thread::set_no_new_privs(true)?;
    }
    Ok(())
}

/// Leaves init what the job has, low ports and raw sockets. A program that an ordinary user starts inherits nothing.
pub(crate) fn give_up(user: &User) -> Result<()> {
    if user.uid != 0 {
        return keep_only(Set::NET_BIND_SERVICE | Set::NET_RAW);
    }
    // Root regains its bounding set with every program.
    if capabilities(None)?.effective.contains(Set::SETPCAP) {
        for one in (0..u64::BITS).map(|bit| Set::from_bits_retain(1 << bit)).filter(|one| !ROOT_KEEPS.contains(*one)) {
            match remove_capability_from_bounding_set(one) {
                Err(rustix::io::Errno::INVAL) => break,
                other => other?,
            }
        }
    }
    keep_only(ROOT_KEEPS)
}
