//! What a rank and its node's agent say to each other, over the agent's Unix socket.
//!
//! The rank connects and sends [`Report::Hello`]. The agent answers with a [`Grant`], followed by the 32 bytes of the
//! node key's seed. The rank then sends further reports until it exits. Each message is one [frame](crate::frame).

use crate::routes::Address;
use secmpi_wire::{Roster, Suite};
use serde::{Deserialize, Serialize};

/// The variable that holds the socket's path.
pub const SOCKET_VARIABLE: &str = "SECMPI_AGENT_SOCKET";
/// Changes whenever a message of this module does.
pub const VERSION: u32 = 1;
/// An agent keeps no more than this of a [`Report`]'s text.
pub const MAX_REPORT: usize = 16 << 10;
/// The longest encoded [`Grant`] that a rank accepts.
pub const MAX_GRANT: usize = 64 << 20;

/// All that a rank needs, but for the key, to reach the other ranks of its job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// Already verified by the agent.
    pub roster: Roster,
    /// This node's index in the roster.
    pub node: usize,
    pub suite: Suite,
    /// Each node's addresses, in the roster's order. Every rank of the job gets the same lists.
    pub addresses: Vec<Vec<Address>>,
    /// The first and last port on which ranks may listen; `None` leaves it to the transport's settings.
    pub ports: Option<(u16, u16)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    Hello {
        version: u32,
    },
    /// A link failed, and the job must end. The message is a whole sentence that names both peers.
    /// The rank waits two seconds to be ended, and only then prints it and exits by itself.
    Fault {
        message: String,
    },
    /// The bytes of records sealed and opened since this rank's last report.
    Stats {
        sealed: u64,
        opened: u64,
    },
}
