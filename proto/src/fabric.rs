//! A job on a fabric: what the owner asks of the agents, and what an agent and its carrier say to each other.
//!
//! The carrier has a socket on its standard input, and ends when that does. The agent sends a [`Task`], which the
//! carrier answers. After [`Task::Open`] the agent sends the [`Peers`], and from then on only descriptors: one
//! connection for each interface that a rank opens. The carrier sends [`Report`]s.

use std::ffi::OsString;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// The name of the socket by which ranks reach the carrier, beside the agent's.
pub const SOCKET: &str = "fabric";
/// These providers work without an adapter, over the kernel's sockets, shared memory or another library.
pub const SOFTWARE_PROVIDERS: [&str; 8] = ["tcp", "net", "sockets", "udp", "shm", "sm2", "lnx", "ucx"];

/// Asks for the names of the node's libfabric providers, in libfabric's order of preference.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListFabrics {
    /// The owner's settings for libfabric.
    pub environment: Vec<(OsString, OsString)>,
}

/// Starts the node's carrier. It comes before the plan, which lists the endpoints of all nodes.
#[derive(Debug, Serialize, Deserialize)]
pub struct OpenFabric {
    pub environment: Vec<(OsString, OsString)>,
    pub choice: Choice,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Choice {
    pub provider: String,
    /// Of the provider's devices, one that has such an address is preferred.
    pub addresses: Vec<IpAddr>,
}

/// Where a carrier receives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    /// With its layers, such as `verbs;ofi_rxm`.
    pub provider: String,
    /// In the provider's own format.
    pub address: Vec<u8>,
    /// A random number that every datagram for this carrier begins with. It keeps strangers out, and protects no data.
    pub token: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Task {
    /// The answer is a `Result<Vec<String>, String>`.
    List,
    /// The answer is a `Result<Endpoint, String>`.
    Open(Choice),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Peers {
    /// In the roster's order.
    pub endpoints: Vec<Endpoint>,
    /// This node's index.
    pub node: usize,
    /// The seconds for which a node may leave datagrams unacknowledged.
    pub patience: u32,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    /// That node acknowledges nothing, or does so again.
    Silence { node: usize, is_silent: bool },
    /// Datagrams to or from that node may be lost, so the job must end.
    LinkFailed { node: usize, why: String },
    /// The carrier cannot go on.
    Failed(String),
}
