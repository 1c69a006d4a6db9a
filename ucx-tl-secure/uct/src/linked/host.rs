//! What the program supplies in place of an agent's socket and of TCP.

use super::network::Tcp;
use secmpi_link::wire::SigningKey;
use secmpi_proto::rank::{Grant, Report};
use std::io;
use std::ops::RangeInclusive;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

/// What stands in for the agent and the network.
pub trait Host: Sync {
    fn grant(&self) -> io::Result<(Grant, SigningKey)>;
    /// Tells whether the agent has it.
    fn report(&self, report: &Report) -> bool;
    /// The counter of encrypted bytes, which the agent reads.
    fn sealed_bytes(&self) -> &AtomicU64;
    fn listen(&'static self) -> io::Result<Tcp>;
}

pub(super) static HOST: OnceLock<&'static dyn Host> = OnceLock::new();

pub(super) fn host() -> &'static dyn Host {
    *HOST.get().expect("UCX knows sectcp only once it is registered")
}

impl Tcp {
    pub(crate) fn listen<SocketOptions>(_ports: RangeInclusive<u16>, _: SocketOptions) -> io::Result<Self> {
        host().listen()
    }
}
