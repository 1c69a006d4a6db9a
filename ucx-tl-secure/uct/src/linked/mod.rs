//! sectcp in a program that links UCX statically, and has neither an agent's socket, TCP nor `dlsym`.

pub(crate) mod agent;
pub(crate) mod network;
pub(crate) mod symbols;

use secmpi_link::wire::SigningKey;
use secmpi_proto::rank::{Grant, Report};
use std::io;
use std::sync::OnceLock;

pub use network::Tcp as Listener;

/// What stands in for the agent and the network.
pub trait Host: Sync {
    fn grant(&self) -> io::Result<(Grant, SigningKey)>;
    /// Tells whether the agent has it.
    fn report(&self, report: &Report) -> bool;
    fn listen(&'static self) -> io::Result<Listener>;
}

static HOST: OnceLock<&'static dyn Host> = OnceLock::new();

/// Puts sectcp into UCX, before that is first used. If it cannot, it says why.
pub fn register(host: &'static dyn Host) -> bool {
    HOST.get_or_init(|| host);
    crate::register::once()
}

fn host() -> &'static dyn Host {
    *HOST.get().expect("UCX knows sectcp only once it is registered")
}
