//! Between an agent and the process that serves and mounts its job's volume.
//!
//! The process has a socket on its standard input, and ends when that does. For each request the agent passes it a new
//! socket there, on which the request and all that belongs to it then travel.

use serde::{Deserialize, Serialize};

use crate::plan::Volume;
use crate::status::VolumeStatus;
use crate::stdio::Bytes;

/// Where the program lies in an installation.
pub const PROGRAM: &str = "libexec/secmpi/secmpi-volume";

/// A failure is carried as its message.
pub type Answer<T> = Result<T, String>;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The answer is a [`crate::control::StoreAccess`], or `None` if this node leaves the serving to the first.
    StartServer(StartServer),
    /// A [`ServerStatus`] comes at once, and another after each change.
    Watch,
    /// The job has started, so snapshots are due from now on. There is no answer.
    TakeSnapshots,
    /// Takes the last snapshot. The answer is the [`VolumeStatus`] after it.
    Finish,
    /// The socket then leads to the mount of this node.
    Serve { node: usize },
    /// The socket then leads to an owner who serves the store.
    UseOwnersStore,
    /// It comes with the FUSE device, the job's `/proc`, and a socket that leads to the first node's server unless the
    /// process has a server itself.
    ///
    /// After the answer the agent sends a `()` once the job has no process left, and the process closes the socket if it
    /// loses the server.
    Mount { node: usize, uid: u32, gid: u32 },
}

#[derive(Serialize, Deserialize)]
pub struct StartServer {
    pub ticket: Bytes,
    pub plan: Volume,
    pub nodes: usize,
    /// Only the first node can reach the store through the owner.
    pub is_first: bool,
    /// An agent that is root must not read and write wherever an owner tells it to.
    pub may_open_directories: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ServerStatus {
    pub volume: VolumeStatus,
    /// At present the store can be used only with the owner's help.
    pub needs_owner: bool,
}
