//! The supervisor's control socket: one request and one answer a connection, as JSON.

use std::net::{Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

/// The answer to each is the list of nodes.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    List,
    Reset(Vec<String>),
    Down,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    /// Where the owner reaches its agent.
    pub agent: SocketAddr,
    /// Where the other guests reach it.
    pub address: Ipv4Addr,
    #[serde(flatten)]
    pub state: State,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub enum State {
    Starting {
        stage: String,
    },
    Ready {
        /// QEMU's process.
        pid: u32,
        start_seconds: f64,
        /// It was resumed from its saved state, and not booted.
        restored: bool,
        /// For how long its heartbeat has been overdue, or 0.
        silent_seconds: u64,
    },
    /// Its processes are gone.
    Stopped {
        cause: String,
    },
}

impl State {
    pub(crate) fn starting(stage: &str) -> Self {
        Self::Starting { stage: stage.to_owned() }
    }
}
