//! Making Internet sockets. Those of MPI's launchers are marked, so that the agent can tell their packets apart.

use std::ffi::c_int;

use libc::socklen_t;

use crate::next::next;
use crate::{fallback, node, ranks, slow_path};

/// The type of service that marks a launcher's packets: network control.
const LAUNCHER_TOS: c_int = 0xc0;

#[unsafe(no_mangle)]
unsafe extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    if domain == libc::AF_INET {
        ranks::note_daemon();
    }
    let is_internet = domain == libc::AF_INET || domain == libc::AF_INET6;
    if is_internet && let Some(node) = node::without_network() {
        return fallback::make_stand_in(node, domain, kind);
    }
    if is_internet {
        slow_path::note_socket();
    }
    // SAFETY: the arguments and the type are socket's.
    let fd = unsafe { next!(socket: fn(c_int, c_int, c_int) -> c_int)(domain, kind, protocol) };
    if fd >= 0 && domain == libc::AF_INET && node::daemon().is_some() {
        let tos = std::ptr::from_ref(&LAUNCHER_TOS).cast();
        // SAFETY: the value has the stated length.
        unsafe { libc::setsockopt(fd, libc::IPPROTO_IP, libc::IP_TOS, tos, size_of::<c_int>() as socklen_t) };
    }
    fd
}
