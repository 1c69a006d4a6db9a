//! Lets a debugger of `secmpi exec` attach to this process.
//!
//! Where Yama's `ptrace_scope` is 1, as on Ubuntu, a process may only trace its own descendants, unless the tracee names
//! another tracer. All descendants of that tracer then count too.

use crate::next::fail;
use crate::node;

/// The sandbox's first process, from which all of the job's processes descend, and no others.
const SANDBOX_INIT: libc::c_ulong = 1;

pub(crate) fn load() {
    // Without a private network there may be no PID namespace either, and process 1 would be the node's own.
    let has_pid_namespace = node::get().is_some() && node::without_network().is_none();
    if has_pid_namespace {
        let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);
        // SAFETY: the call takes only numbers. It fails on a kernel without Yama, which needs no such permission.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, SANDBOX_INIT, 0, 0, 0) };
        // A program may count on finding `errno` as the loader left it.
        fail(errno);
    }
}
