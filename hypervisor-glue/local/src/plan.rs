//! What the library and its helper program agree on: names, addresses and the helper's reports.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

/// How a program inside a node reaches that node's TPM. Each node has its own loopback interface.
pub const TCTI: &str = "swtpm:host=127.0.0.1,port=2321";

/// The most nodes in one cluster. Every node holds a neighbour entry for each of the others.
pub const MAX_NODES: usize = 512;

pub(crate) fn name(index: usize) -> String {
    format!("node{index}")
}

/// Node 0 is 10.77.0.1. The network has no route out, so it cannot clash with the machine's own.
pub(crate) fn address(index: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 77, 0, 1).to_bits() + index as u32)
}

/// How complete a packet capture is.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Captured {
    /// Packets in the file.
    pub packets: u64,
    /// Packets that crossed the link faster than they could be written, and are missing from the file.
    pub dropped: u64,
}

/// One line of the helper's standard output.
#[derive(Deserialize, Serialize)]
pub(crate) enum Report {
    Ready { inits: Vec<u32>, ek_ca: Option<Vec<u8>> },
    Stopped(Option<Captured>),
    Failed(String),
}
