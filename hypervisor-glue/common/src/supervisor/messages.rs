//! The requests that a supervisor takes, and its replies.

use std::net::{Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

/// The name of a supervisor's socket in its state directory.
pub(super) const CONTROL_SOCKET: &str = "control";

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum SupervisorRequest {
    /// Gives [`SupervisorReply::Nodes`].
    List,
    /// Begins to return these nodes to their measured state, and gives [`SupervisorReply::Nodes`].
    Reset(Vec<String>),
    /// Gives [`SupervisorReply::TpmAuthority`].
    TpmAuthority,
    /// Lets the nodes outlive the command that started them, and gives [`SupervisorReply::Kept`].
    Keep,
    /// Ends the nodes. [`SupervisorReply::Ended`] comes when they are gone.
    Down,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum SupervisorReply {
    TpmAuthority(Option<Vec<u8>>),
    Kept,
    Ended(Option<CaptureSummary>),
    /// The answer to any request that fails.
    Refused(Refusal),
    /// A bare JSON array.
    #[serde(untagged)]
    Nodes(Vec<NodeStatus>),
}

/// Why a supervisor did not do what it was asked.
#[derive(Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("it has no node {0:?}")]
    UnknownNode(String),
    /// This kind of node cannot do that. The text says what it can do.
    #[error("{0}")]
    Unsupported(String),
    #[error("its supervisor does not understand the request: {0}")]
    Malformed(String),
    #[error("{0}")]
    Failed(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub name: String,
    /// Where the owner reaches its agent. A local node has none, since each job starts its own.
    pub agent: Option<SocketAddr>,
    /// Where the other nodes reach it.
    pub address: Ipv4Addr,
    #[serde(flatten)]
    pub state: NodeState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub enum NodeState {
    Starting {
        stage: String,
    },
    Ready {
        /// The host's process that runs the node: its QEMU, or the first process of a local node.
        pid: u32,
        start_seconds: f64,
        /// It was resumed from its saved state, and not booted.
        restored: bool,
        /// For how long its heartbeat has been overdue, or 0.
        silent_seconds: u64,
    },
    Stopped {
        cause: String,
    },
}

impl NodeState {
    pub fn starting(stage: &str) -> Self {
        Self::Starting { stage: stage.to_owned() }
    }

    /// The state of a node that has just booted.
    pub fn booted(pid: u32, start_time: std::time::Duration) -> Self {
        Self::Ready { pid, start_seconds: start_time.as_secs_f64(), restored: false, silent_seconds: 0 }
    }

    /// Why the node has stopped, if it has.
    pub fn stop_cause(&self) -> Option<&str> {
        match self {
            Self::Stopped { cause } => Some(cause),
            _ => None,
        }
    }
}

/// How complete a packet capture is.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct CaptureSummary {
    /// Packets in the file.
    pub packets: u64,
    /// Packets that crossed the link faster than they could be written, and are missing from the file.
    pub dropped: u64,
}
