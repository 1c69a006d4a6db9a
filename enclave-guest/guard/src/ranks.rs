//! What a launcher's daemon does with its ranks, as the agent's ledger needs to know it.

use std::ffi::{CStr, c_int};
use std::os::unix::process::parent_id;
use std::process::id;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::next::next;
use crate::variables::{find, name_of, value_of};
use crate::{agent, grace, node, sync};

/// Where launchers put a rank's number, and the size of its world. Hydra gives no size with `PMI_ID`.
const RANK_VARIABLES: [&[u8]; 3] = [b"OMPI_COMM_WORLD_RANK", b"PMI_RANK", b"PMI_ID"];
const SIZE_VARIABLES: [&[u8]; 2] = [b"OMPI_COMM_WORLD_SIZE", b"PMI_SIZE"];

/// The process that last told the agent that it is a daemon. Its children inherit this.
static DAEMON: AtomicU32 = AtomicU32::new(0);

/// Hydra's daemon never forks as it starts, and on the first node it makes no socket.
pub(crate) fn load() {
    if node::daemon().is_some() && std::env::current_exe().is_ok_and(|program| program.ends_with(node::HYDRA_DAEMON)) {
        note_daemon();
    }
}

/// Open MPI's daemons fork as they start, so one is known by its first socket and not by its loading.
pub(crate) fn note_daemon() {
    if let Some(node) = node::daemon().filter(|_| DAEMON.swap(id(), Relaxed) != id()) {
        agent::tell(node, format_args!("daemon {}", id()));
    }
}

/// This process is about to become a program with this environment. A rank that cannot be counted does not start.
pub(crate) fn note_start<'a>(entries: impl Iterator<Item = &'a CStr> + Clone) {
    let Some(node) = node::daemon() else { return };
    let daemon = parent_id();
    if DAEMON.load(Relaxed) != daemon {
        return;
    }
    let Some(rank) = number_in(entries.clone(), &RANK_VARIABLES) else { return };
    let told = match number_in(entries, &SIZE_VARIABLES) {
        Some(size) => agent::try_tell(node, format_args!("rank {daemon} {} {rank} {size}", id())),
        None => agent::try_tell(node, format_args!("rank {daemon} {}", id())),
    };
    match told {
        Ok(false) if !grace::is_stopping_this_launcher() => {}
        // The job is being stopped, and this rank may be too late for the signal. It has nothing to save yet.
        // SAFETY: this only ends the process.
        Ok(_) => unsafe { libc::_exit(128 + libc::SIGTERM) },
        Err(_) => node::refuse(
            "a rank cannot start, because it cannot report to its node's agent: see `secmpi logs --agents`",
        ),
    }
}

/// Whether this process is a rank, or was started by one.
pub(crate) fn is_in_rank() -> bool {
    // SAFETY: as for any `getenv`, the program does not change its environment meanwhile.
    RANK_VARIABLES.iter().any(|name| unsafe { find(name) }.is_some())
}

/// The value of the first of `names` that the environment has.
fn number_in<'a>(entries: impl Iterator<Item = &'a CStr> + Clone, names: &[&[u8]]) -> Option<u32> {
    let entry = names.iter().find_map(|name| entries.clone().find(|entry| name_of(entry) == *name))?;
    value_of(entry).to_str().ok()?.parse().ok()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn waitpid(pid: libc::pid_t, status: *mut c_int, options: c_int) -> libc::pid_t {
    let mut own = 0;
    let status = if status.is_null() { &raw mut own } else { status };
    // SAFETY: the arguments and the type are waitpid's.
    unsafe {
        let child = next!(waitpid: fn(libc::pid_t, *mut c_int, c_int) -> libc::pid_t)(pid, status, options);
        if let Some(node) =
            node::daemon().filter(|_| child > 0 && (libc::WIFEXITED(*status) || libc::WIFSIGNALED(*status)))
        {
            agent::tell(node, format_args!("ended {} {child} {}", id(), *status));
        }
        child
    }
}

extern "C" fn note_exit() {
    if let Some(node) = node::daemon().filter(|_| DAEMON.load(Relaxed) == id()) {
        agent::tell(node, format_args!("exit {}", id()));
    }
    sync::note_exit();
}

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = note_exit;

#[unsafe(no_mangle)]
unsafe extern "C" fn _exit(status: c_int) -> ! {
    note_exit();
    loop {
        // SAFETY: this is all that the C library's function does.
        unsafe { libc::syscall(libc::SYS_exit_group, status) };
    }
}
