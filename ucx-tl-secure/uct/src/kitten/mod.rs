//! sectcp in a Kitten VM, linked statically with UCX: what stands in for the agent's socket, TCP and `dlsym`.

pub(crate) mod job;
pub(crate) mod network;
pub(crate) mod symbols;

/// Called once, before the program's `main`. Kitten has no sockets, so UCX has no other way out of the VM.
#[unsafe(no_mangle)]
extern "C" fn sectcp_register() -> bool {
    crate::register::once()
}
