//! The addresses inside a job. They come from the block for benchmarks (RFC 2544), which no network routes.

use std::collections::HashMap;
use std::net::Ipv4Addr;

pub use secmpi_proto::routes::private_address as address_of;

pub const PREFIX: u8 = 16;
/// The job's name server, which knows no name. Those that the job may use are in its `/etc/hosts`.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 18, 255, 254);

#[derive(Clone, Debug, Default)]
pub struct Addresses {
    pub nodes: usize,
    /// Further addresses of nodes: those that they have outside the job.
    pub aliases: HashMap<Ipv4Addr, usize>,
}

impl Addresses {
    pub fn node_at(&self, address: Ipv4Addr) -> Option<usize> {
        let node = address.to_bits().wrapping_sub(address_of(0).to_bits()) as usize;
        if node < self.nodes { Some(node) } else { self.aliases.get(&address).copied() }
    }
}
