//! What the owner asks of an agent, and what the agents of a job ask of each other.
//!
//! Each request opens a stream of its own, and is answered there by a [`Reply`] of the type that its variant names.

use crate::routes::Address;
use secmpi_wire::{JobId, PublicKey, SignedRoster, Suite};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;

/// Changes whenever a message of this module does.
pub const ALPN: &[u8] = b"secmpi-control/1";
/// Where an agent listens for its owners and for the other agents of its job.
pub const AGENT_PORT: u16 = 7420;
/// The most nodes in a job: mpirun talks to every daemon directly.
pub const MAX_NODES: usize = 4096;
/// What an agent writes before TLS begins on its standard output, since login scripts may have written there first.
pub const BANNER: &[u8] = b"\nsecmpi-agent\n";

/// The error is a message for the owner.
pub type Reply<T> = Result<T, String>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// One step of attestation, opaque here. It needs no claim. Replies [`Bytes`].
    Attest { job: JobId, request: Bytes },
    /// Takes an idle agent for a job. The other nodes will connect to the `first`. Replies [`Facts`].
    Claim { job: JobId, first: bool },
    /// Returns to a detached job. The requests below need this or a claim on the same connection. Replies [`Status`].
    Resume { job: JobId },
    /// Replies, once the node is linked to the first, with warnings as `Vec<String>`.
    Join(Box<Plan>),
    /// Replies `()`. Then the stream carries the program's input one way and its [`Output`] the other.
    Run { program: Program, terminal: Option<WindowSize> },
    /// Starts the program without input, and keeps its output for [`Request::Follow`]. Replies `()`.
    RunDetached(Program),
    /// Replies `()`, followed by the kept [`Output`] from its beginning.
    Follow,
    /// Signals the program. Replies `()`.
    Signal(i32),
    /// Replies `()`.
    Resize(WindowSize),
    /// Replies `()`. Then the owner sends staged files, and gets [`Output`].
    StageIn,
    /// Replies `()`, followed by staged files.
    StageOut(Vec<PathBuf>),
    /// Replies `()`, followed by a new [`Status`] at each change.
    Watch,
    /// Lets the job outlive the owner's connection. Replies `()`.
    Detach,
    /// Ends the job's processes and keeps its files. Replies [`Status`].
    Finish,
    /// Ends the job and removes all of it. Replies `()`.
    Erase,
}

/// Between the first node and another.
#[derive(Debug, Serialize, Deserialize)]
pub enum PeerRequest {
    /// Chooses this connection among those that were tried. Replies `()`.
    Greet,
    /// Runs mpirun's shell command for a daemon. Replies `()`, followed by [`Output`].
    Daemon(OsString),
    /// Replies `()`. Then the stream is joined to a daemon's port.
    Tunnel(u16),
}

/// What an agent tells about its node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Facts {
    /// The job's private directory.
    pub directory: PathBuf,
    pub addresses: Vec<Address>,
    /// Where other agents reach this one, if it listens.
    pub port: Option<u16>,
    /// Equal on nodes that share one kernel, and so its processors.
    pub boot_id: String,
    pub processors: usize,
}

/// The job, as every node gets it once all are admitted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub roster: SignedRoster,
    /// The key that the owner trusts to sign the roster.
    pub signer: PublicKey,
    pub suite: Suite,
    /// In the roster's order.
    pub nodes: Vec<Placement>,
    pub first: Facts,
    pub ports: Option<PortRange>,
    pub environment: Vec<(OsString, OsString)>,
    /// `None` selects the private working directory.
    pub directory: Option<PathBuf>,
    pub umask: u32,
    pub mpirun: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placement {
    pub addresses: Vec<Address>,
    /// `None` leaves it to Open MPI, which counts the cores.
    pub slots: Option<u32>,
    pub max_slots: Option<u32>,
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
pub enum Output {
    Stdout(Bytes),
    Stderr(Bytes),
    /// The last message. A signal counts as 128 plus its number.
    Exit(u8),
}

/// One node's view of its job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    /// The program's exit status, on the first node.
    pub exit: Option<u8>,
    /// What ranks reported about their links. Each ends that run of mpirun.
    pub faults: Vec<String>,
    /// How many there were; `faults` holds the first and the last few.
    pub fault_count: usize,
    /// Why the job cannot go on.
    pub failure: Option<String>,
    /// The bytes that this node's ranks encrypted.
    pub sealed: u64,
}

/// TCP ports, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

impl FromStr for PortRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(Self { first, last }),
            _ => Err(format!("{text:?} is not a range of ports: write FIRST-LAST, such as 7421-7676")),
        }
    }
}

impl std::fmt::Display for PortRange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_range_is_ordered_and_has_no_port_zero() {
        assert_eq!("7421-7676".parse(), Ok(PortRange { first: 7421, last: 7676 }));
        assert_eq!("80".parse(), Ok(PortRange { first: 80, last: 80 }));
        for bad in ["", "0-5", "9-8", "1-65536", "a-b"] {
            assert!(bad.parse::<PortRange>().is_err(), "{bad}");
        }
    }
}
