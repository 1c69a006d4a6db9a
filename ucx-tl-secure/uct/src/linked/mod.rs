//! sectcp in a program that links UCX statically, and has neither an agent's socket, TCP nor `dlsym`.

pub(crate) mod agent;
mod host;
pub(crate) mod network;
pub(crate) mod symbols;

pub use host::Host;
pub use network::Tcp as Listener;

/// Puts sectcp into UCX, before that is first used. If it cannot, it says why.
pub fn register(host: &'static dyn Host) -> bool {
    host::HOST.get_or_init(|| host);
    crate::register::once()
}
