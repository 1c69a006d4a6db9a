//! A rank's frames: through a ring to a neighbour that has one, and otherwise through the agent.

use std::io;
use std::time::{Duration, Instant};

use secmpi_stream::frame::{MAILBOX_SIZE, from_mailbox, to_mailbox};
use secmpi_stream::{Address, Carrier};

use crate::calls::{self, Give, Take};
use crate::ring::Ring;

/// While rings are polled, the agent is asked this often, since that leaves the rings unwatched for a while.
const BETWEEN_CALLS: Duration = Duration::from_micros(500);

pub(crate) struct Neighbour {
    pub address: Address,
    pub inbox: Ring,
    pub outbox: Ring,
}

pub(crate) struct Frames {
    neighbours: Vec<Neighbour>,
    /// When the agent is next asked for a frame. Never, while all of the rank's peers have rings.
    next_call: Option<Instant>,
    frame: [u8; MAILBOX_SIZE],
}

impl Frames {
    pub fn new(neighbours: Vec<Neighbour>, ranks: usize) -> Self {
        let has_others = neighbours.is_empty() || neighbours.len() + 1 < ranks;
        Self { neighbours, next_call: has_others.then(Instant::now), frame: [0; _] }
    }
}

impl Carrier for Frames {
    fn send(&mut self, to: Address, payload: &[u8]) -> io::Result<()> {
        if let Some(neighbour) = self.neighbours.iter_mut().find(|neighbour| neighbour.address == to) {
            neighbour.outbox.push(payload);
            return Ok(());
        }
        self.next_call.get_or_insert_with(Instant::now);
        calls::give(Give::Send, &to_mailbox(to, payload))
    }

    fn receive(&mut self) -> io::Result<Option<(Address, &[u8])>> {
        let popped = self.neighbours.iter_mut().find_map(|one| Some((one.address, one.inbox.pop(&mut self.frame)?)));
        if let Some((from, length)) = popped {
            return Ok(Some((from, &self.frame[..length])));
        } else if self.next_call.is_none_or(|time| Instant::now() < time) {
            return Ok(None);
        }
        let length = calls::take(Take::Receive, &mut self.frame)?;
        if length.is_none() && !self.neighbours.is_empty() {
            self.next_call = Some(Instant::now() + BETWEEN_CALLS);
        }
        Ok(length.and_then(|length| from_mailbox(self.frame.get(..length)?)))
    }

    /// Nothing would wake a rank for a frame in a ring, and its core is its own.
    fn wait(&mut self) -> io::Result<()> {
        if self.neighbours.is_empty() { calls::give(Give::Wait, &[]) } else { Ok(()) }
    }
}
