//! What the owner asks of an agent, and what the agents of a job ask of each other.
//!
//! Each request opens a stream of its own, and is answered there by a [`Reply`] of the type that its variant names.
//! Streams simply end with their session, so whatever must show truncation has a last message of its own.

use std::ffi::OsString;

use secmpi_wire::JobId;
use serde::{Deserialize, Serialize};

use crate::launch::Launch;
use crate::plan::Plan;

/// Where an agent listens for its owners and for the other agents of its job.
pub const AGENT_PORT: u16 = 7420;
/// What an agent writes before TLS begins on its standard output, since login scripts may have written there first.
pub const BANNER: &[u8] = b"\nsecmpi-agent\n";
/// What a login writes instead, if the agent that it was to lead to has ended.
pub const NO_AGENT: &[u8] = b"\nsecmpi-agent is gone\n";

/// The error is a message for the owner.
pub type Reply<T> = Result<T, String>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// One step of attestation, opaque here. It needs no claim. Replies [`Bytes`].
    Attest { job: JobId, request: Bytes },
    /// Takes an idle agent for a job. Replies [`crate::plan::Facts`].
    Claim { job: JobId },
    /// Returns to a job. To `drive` it ends the session that did so before. Replies [`crate::status::Status`].
    Resume { job: JobId, drive: bool },
    /// This needs a claim or a return in the same session.
    Job(JobRequest),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum JobRequest {
    /// Replies, once the node is linked to the first, with warnings as `Vec<String>`.
    Join(Box<Plan>),
    /// Starts the program on the first node. A detached one's output is kept even once it was shown. Replies `()`.
    Run { program: Program, terminal: Option<WindowSize>, is_detached: bool },
    /// Replies `()`. Then the owner sends [`Input`], and the stream ends once the node has taken it.
    Input,
    /// Replies whether the output is still whole, followed by the kept [`Output`]. The owner sends `()` for each piece
    /// that it has shown.
    Follow,
    /// Signals the program. Replies `()`.
    Signal(i32),
    /// Replies `()`.
    Resize(WindowSize),
    /// Replies `()`. Then the stream leads to the file server in the job's private working directory.
    Files,
    /// Opens the plan's volume, on the first node before the others. A node that gets no ticket for the store has the
    /// first serve it. Replies with why it reaches the store through the owner, if it does, as `Option<String>`.
    Mount(Option<Bytes>),
    /// Replies `()`: at once, or `only_if_needed` when no other command serves the store. Then the node asks the owner
    /// for the store's files on this stream.
    Store { only_if_needed: bool },
    /// Has the first node store all of a finished job's volume. Replies [`crate::status::VolumeStatus`].
    Snapshot,
    /// Replies `()`, followed by a new [`crate::status::Status`] at each change.
    Watch,
    /// Gives the job's processes `SIGTERM` and their grace period. Replies `()` at once.
    Stop,
    /// Ends the job's processes, if need be for this failure, and keeps its files. Replies [`crate::status::Status`].
    Finish(Option<String>),
    /// Ends the job and removes all of it. Replies `()`.
    Erase,
}

/// What a node without a network of its own asks of its owner.
#[derive(Debug, Serialize, Deserialize)]
pub enum OwnerRequest {
    /// Replies `()`. Then the stream is joined to the allowed service of this index.
    Forward(usize),
}

/// Between the first node and another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PeerRequest {
    /// The program starts. Replies `()`.
    Start,
    /// As [`JobRequest::Stop`].
    Stop,
    /// The job is over, perhaps for this failure. Replies `()`.
    End(Option<String>),
    /// Runs a launcher's shell command for a daemon. Replies `()`, followed by [`Output`].
    Daemon(OsString),
    /// Replies `()`. Then the stream is joined to a daemon's port, in a job without a private network.
    DaemonPort(u16),
    /// Replies `()`. Then the stream is a connection to this node's agent, for a node that cannot reach it directly.
    Agent(usize),
    /// Replies `()`. Then the stream leads to the volume's server.
    Volume,
    /// Starts a Kitten VM's rank. Replies `()`. Then the messages of [`crate::launch`] follow.
    Rank(Launch),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Program {
    Mpirun(Vec<OsString>),
    /// With a command, or reading commands from its input.
    Shell(Option<OsString>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bytes(#[serde(with = "serde_bytes")] pub Vec<u8>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Input {
    Data(Bytes),
    /// Only this closes the program's input, so that it never takes a part for the whole.
    End,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Output {
    Stdout(Bytes),
    Stderr(Bytes),
    /// The last message. A signal counts as 128 plus its number.
    Exit(u8),
}
