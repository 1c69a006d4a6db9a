//! A job's nodes have no ssh server. A program that names the system's `ssh` by its path, as `scp` does, gets the job's.

use std::ffi::{CStr, c_char};

use crate::node;

const SYSTEM_SSH: [&CStr; 2] = [c"/usr/bin/ssh", c"/bin/ssh"];

/// The program to start in place of `path`. It allocates nothing, so it may run after `fork`.
///
/// # Safety
/// `path` is null or a C string.
pub(crate) unsafe fn redirect(path: *const c_char) -> *const c_char {
    let Some(node) = node::get().filter(|_| !path.is_null()) else { return path };
    // SAFETY: by the contract.
    if !SYSTEM_SSH.contains(&unsafe { CStr::from_ptr(path) }) {
        return path;
    }
    // A container may not see the agent's program.
    // SAFETY: the path is a C string.
    let can_run_agent = unsafe { libc::access(node.agent_program.as_ptr(), libc::X_OK) } == 0;
    if can_run_agent { node.ssh_program.as_ptr() } else { path }
}
