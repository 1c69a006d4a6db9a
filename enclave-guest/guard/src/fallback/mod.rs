//! The fallback for nodes that forbid network namespaces, as far as a preload provides it.
//!
//! Such a job has no private network, and the kernel refuses every Internet socket: the sandbox's own `fallback` and
//! `seccomp` modules see to that. This module confines nothing. It lets Open MPI's launchers work within the confinement.

mod interfaces;
mod sockets;

pub(crate) use sockets::make_stand_in;
