//! What a launcher or its daemon needs before its own code runs.

use std::ffi::CStr;

use crate::node;
use crate::variables::{find, name_of};

/// By these a job shares out more ranks than it has slots. Open MPI refuses them beside an order to the contrary.
const OVERSUBSCRIBING: [&CStr; 2] = [c"OMPI_MCA_rmaps_base_oversubscribe", c"PRTE_MCA_rmaps_default_mapping_policy"];
/// As for a rank. Some programs walk through every possible descriptor.
const MAX_FILES: libc::rlim_t = 1 << 17;

pub(crate) fn load() {
    let Some(node) = node::daemon() else { return };
    // SAFETY: there is no other thread yet. The entries live as long as the process, and nothing writes to them.
    unsafe {
        for entry in node.restored.iter().filter(|entry| find(name_of(entry)).is_none()) {
            libc::putenv(entry.as_ptr().cast_mut());
        }
        if forbids_oversubscribing() {
            OVERSUBSCRIBING.iter().for_each(|name| _ = libc::unsetenv(name.as_ptr()));
        }
    }
    raise_file_limit();
}

/// An argument of the program that merely looks like this leaves the job with mpirun's own default.
///
/// # Safety
/// No other thread changes the environment.
unsafe fn forbids_oversubscribing() -> bool {
    let line = std::fs::read("/proc/self/cmdline").unwrap_or_default();
    let line = String::from_utf8_lossy(&line).to_ascii_lowercase();
    // SAFETY: by the contract.
    let by_variable = unsafe { find(b"OMPI_MCA_rmaps_base_no_oversubscribe") }.is_some();
    by_variable || ["-nooversub", ":nooversub", "_no_oversubscribe"].iter().any(|order| line.contains(order))
}

/// A daemon holds several descriptors for each rank, and hangs when they run out.
fn raise_file_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a valid structure.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_cur.max(limit.rlim_max.min(MAX_FILES));
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}
