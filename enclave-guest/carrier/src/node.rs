//! What a carrier knows of one node: the datagrams that wait for it, their order, and whether it still answers.

use std::collections::{BTreeMap, VecDeque};

use crate::envelope::{Envelope, Kind};
use crate::pool::Segment;
use crate::port::Departure;

/// A node that has acknowledged nothing for so many seconds is reported as silent.
const NOTICE_SECONDS: u32 = 5;
/// What an early datagram is taken to cost, beside its bytes.
const ENTRY_COST: usize = 128;

pub(crate) enum Outgoing {
    /// Its envelope is written already.
    Segment {
        port: u16,
        departure: Departure,
    },
    Gone(Envelope),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Liveness {
    Heard,
    Silent,
    Lost,
}

#[derive(Default)]
pub(crate) struct Node {
    token: u64,
    /// What the device has not yet taken. Segments stay in their rings meanwhile, which bounds them.
    pub queue: VecDeque<Outgoing>,
    /// The sends that the device has taken and not completed.
    pub in_flight: usize,
    /// Whether the node is in the carrier's list of those with something to send.
    pub is_listed: bool,
    pub owes_probe: bool,
    pub owes_acknowledgement: bool,
    /// How many datagrams have been numbered for the node, and how many of them it has acknowledged.
    numbered: u64,
    acknowledged: u64,
    seconds_unacknowledged: u32,
    /// What the agent was last told.
    pub is_silent: bool,
    /// The number of the next datagram from the node.
    pub expected: u64,
    /// Datagrams that have overtaken that one, as short ones overtake long ones on most fabrics.
    early: BTreeMap<u64, (Envelope, Segment)>,
    pub early_cost: usize,
}

impl Node {
    pub fn new(token: u64) -> Self {
        Self { token, ..Self::default() }
    }

    /// The envelope of the next datagram that must arrive in order.
    #[inline]
    pub fn number(&mut self, kind: Kind, from_node: u16, from_port: u16, to_port: u16) -> Envelope {
        let sequence = self.numbered;
        self.numbered += 1;
        Envelope { token: self.token, sequence, kind, from_node, from_port, to_port }
    }

    /// The envelope of a probe or an acknowledgement.
    pub fn signal(&self, kind: Kind, from_node: u16) -> Envelope {
        Envelope { token: self.token, sequence: self.expected, kind, from_node, from_port: 0, to_port: 0 }
    }

    pub fn acknowledge(&mut self, count: u64) {
        if self.acknowledged < count && count <= self.numbered {
            self.acknowledged = count;
            self.seconds_unacknowledged = 0;
        }
    }

    /// Call this once a second. Only a node that owes an acknowledgement is probed, so an idle job sends nothing.
    pub fn tick(&mut self, patience: u32) -> Liveness {
        if self.acknowledged == self.numbered {
            return Liveness::Heard;
        }
        self.owes_probe = true;
        // The first probe goes out only now, so no time has counted yet.
        let waited = self.seconds_unacknowledged;
        self.seconds_unacknowledged += 1;
        match waited {
            _ if waited >= patience => Liveness::Lost,
            NOTICE_SECONDS.. => Liveness::Silent,
            _ => Liveness::Heard,
        }
    }

    pub fn has_seen(&self, sequence: u64) -> bool {
        sequence < self.expected || self.early.contains_key(&sequence)
    }

    pub fn keep_early(&mut self, envelope: Envelope, segment: Segment) {
        self.early_cost += ENTRY_COST + segment.len();
        self.early.insert(envelope.sequence, (envelope, segment));
    }

    /// The early datagram whose turn has come, if there is one.
    #[inline]
    pub fn take_due(&mut self) -> Option<(Envelope, Segment)> {
        let (envelope, segment) = self.early.remove(&self.expected)?;
        self.early_cost -= ENTRY_COST + segment.len();
        Some((envelope, segment))
    }
}
