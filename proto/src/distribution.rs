//! What every node needs leaves the owner once. The nodes pass it on, and the owner tells each what it must hash to.

use std::io;
use std::net::SocketAddr;

use secmpi_wire::{PublicKey, sha256};
use serde::{Deserialize, Serialize};

use crate::frame;
use crate::plan::Plan;

/// A `Join` for which the node gets the plan from the first node. It replies `None` if it cannot, and has not joined.
#[derive(Debug, Serialize, Deserialize)]
pub struct JoinByDigest {
    /// The SHA-256 of the plan's frame.
    pub digest: [u8; 32],
    pub first_node: PublicKey,
    /// Where that node listens, best first.
    pub addresses: Vec<SocketAddr>,
}

impl JoinByDigest {
    pub fn digest_of(plan: &Plan) -> [u8; 32] {
        sha256(&frame::encode(plan))
    }

    /// The plan in `frame`, if it is the one that the owner means.
    pub fn open(&self, mut frame: &[u8]) -> io::Result<Plan> {
        if sha256(frame) != self.digest {
            return Err(io::Error::other("the first node has another plan than the owner"));
        }
        let length = frame.len();
        frame::read(&mut frame, length)
    }
}

/// Asks a node for the frame of its plan.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetPlan;

/// Has a node copy the staged files from another that has them all.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CopyFiles {
    pub from: usize,
    /// The bytes that must be free first.
    pub room: u64,
    /// Covers the name, size and content of every file, as the owner has read them.
    pub digest: [u8; 32],
}

/// Whichever it is, the node has stopped writing.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CopyOutcome {
    Complete,
    /// For this reason. Another sender may do better.
    Failed(String),
    /// This kind of node takes files only from its owner.
    Unsupported,
}

/// After the reply the stream leads to the node's file server, as for the owner.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadFiles;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_with_another_digest_is_refused_unread() {
        let request = JoinByDigest { digest: sha256(b"meant"), first_node: PublicKey([0; 32]), addresses: Vec::new() };
        assert_eq!(request.open(b"other").unwrap_err().to_string(), "the first node has another plan than the owner");
    }
}
