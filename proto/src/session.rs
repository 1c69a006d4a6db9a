//! What begins a TLS connection of a session, and what follows on it.

use secmpi_wire::{PublicKey, Signature};
use serde::{Deserialize, Serialize};

/// Changes whenever a message between owner and agents does.
pub const ALPN: &[u8] = b"secmpi-control/3";
/// The longest message of a session.
pub const MAX_MESSAGE: usize = (64 << 10) + 64;

/// What a session carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SessionKind {
    Streams,
    /// The private network. After the [`Welcome`], a connection carries sectcp records instead of TLS.
    Packets,
    /// Streams on which one node asks another for its evidence.
    Attestation,
    /// Streams on which one node makes requests of another, beside the links to the first node.
    Requests,
}

/// The client's first message on every connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Opening {
    /// Begins or resumes a session. The server answers with a [`Welcome`].
    Hello(Hello),
    /// The client expected this key, and met another. The server answers with an `Option` of a [`Retirement`].
    AskForRetirement(PublicKey),
}

/// An agent has a new key for each job. When it has erased a job, it signs this with that job's key.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Retirement(pub Signature);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    /// Random, and the same on all connections of a session.
    pub session: [u8; 16],
    pub kind: SessionKind,
    /// The seconds of silence after which both ends give up.
    pub patience: u32,
    /// Counts the session's connections, so that one that was given up cannot displace a later one.
    pub attempt: u64,
    /// The number of messages received so far; `None` until the server has once answered.
    pub received: Option<u64>,
}

/// The server's answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Welcome {
    /// The number of messages received so far.
    Received(u64),
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    /// Followed by a message of this many bytes.
    Message(u32),
    /// The number of messages that were passed on, and so need not be kept. It is also the heartbeat.
    Consumed(u64),
    /// The session ends, for this reason.
    Bye(String),
}
