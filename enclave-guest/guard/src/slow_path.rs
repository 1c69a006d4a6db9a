//! Tells the agent what kind of program a rank is, so that the owner can be told why it took the slow path.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::{agent, node, ranks};

static HAS_TOLD: AtomicBool = AtomicBool::new(false);

/// Call this when the process makes an Internet socket. By then it has loaded the library that wants one.
pub(crate) fn note_socket() {
    let Some(node) = node::get().filter(|node| !node.is_daemon) else { return };
    if HAS_TOLD.swap(true, Relaxed) || !ranks::is_in_rank() {
        return;
    }
    let mappings = std::fs::read("/proc/self/maps").unwrap_or_default();
    let mappings = String::from_utf8_lossy(&mappings);
    let user = if !mappings.contains("/libmpi") {
        "program"
    } else if mappings.contains("/libfabric.so") && !mappings.contains("/libopen-pal") {
        "libfabric"
    } else {
        "mpi"
    };
    agent::tell(node, format_args!("socket {user}"));
}
