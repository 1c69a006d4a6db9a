//! Where each node has a directory of its own, mpirun has the agent make them the same before it starts and as it ends.

use std::process::id;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::{agent, node};

/// The programs that mpirun starts on each node. Every other launcher is one that a script has run.
const DAEMONS: [&str; 3] = ["orted", "prted", node::HYDRA_DAEMON];

/// The process that is mpirun. Its children inherit this.
static MPIRUN: AtomicU32 = AtomicU32::new(0);

pub(crate) fn load() {
    let has_own_directory = node::daemon().is_some_and(|node| node.apart.is_some());
    let is_daemon = || std::env::current_exe().is_ok_and(|program| DAEMONS.iter().any(|name| program.ends_with(name)));
    if has_own_directory && !is_daemon() {
        MPIRUN.store(id(), Relaxed);
        synchronise();
    }
}

pub(crate) fn note_exit() {
    if MPIRUN.compare_exchange(id(), 0, Relaxed, Relaxed).is_ok() {
        synchronise();
    }
}

fn synchronise() {
    if node::daemon().is_some_and(|node| agent::try_tell(node, format_args!("sync")).is_err()) {
        // Refusing ends this process, which would otherwise try again as it exits.
        MPIRUN.store(0, Relaxed);
        node::refuse("cannot bring the nodes' staged directories up to date for mpirun: see `secmpi logs --agents`");
    }
}
