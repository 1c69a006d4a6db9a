//! The nodes' names and addresses.

use std::net::Ipv4Addr;

pub fn name(index: usize) -> String {
    format!("node{index}")
}

/// Node 0 is 10.77.0.1. The network has no route out, so it cannot clash with the machine's own.
pub fn address(index: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 77, 0, 1).to_bits() + index as u32)
}
