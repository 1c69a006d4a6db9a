//! What several targets share: a job of two nodes whose keys the fuzzer holds, so that it gets past authentication.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};

use secmpi_wire::handshake::{Credentials, Handshake, HandshakeError, Session};
use secmpi_wire::{Assurance, JobId, Member, Roster, SigningKey, Suite};

pub const JOB: JobId = JobId([7; 16]);

/// The key of node 0 or 1. Any other number gives an outsider's.
pub fn key(node: u8) -> SigningKey {
    SigningKey::from_seed(&[node; 32]).unwrap()
}

pub fn roster() -> Roster {
    let member = |node| Member { name: format!("node{node}"), key: key(node).public(), level: Assurance::Simulated };
    Roster { job: JOB, owner: key(9).public(), nodes: vec![member(0), member(1)] }
}

/// The credentials of both nodes, in the suite that `choice` picks.
pub fn nodes(choice: u8) -> [Arc<Credentials>; 2] {
    static ALL: LazyLock<[[Arc<Credentials>; 2]; Suite::ALL.len()]> = LazyLock::new(|| {
        Suite::ALL.map(|suite| [0, 1].map(|node| Arc::new(Credentials::new(key(node), roster(), suite).unwrap())))
    });
    ALL[usize::from(choice) % ALL.len()].clone()
}

/// Gives a handshake what it asks for of `bytes`, at most `piece` at a time, and leaves the rest.
pub fn feed(side: &mut Handshake, bytes: &mut VecDeque<u8>, piece: usize) -> Result<Option<Session>, HandshakeError> {
    while !bytes.is_empty() {
        let count = side.input().len().min(bytes.len()).min(piece.max(1));
        assert!(count > 0, "the handshake has stalled");
        side.input().iter_mut().zip(bytes.drain(..count)).for_each(|(place, byte)| *place = byte);
        if let Some(session) = side.received(count, |_| true)? {
            return Ok(Some(session));
        }
    }
    Ok(None)
}
