//! Where things lie in the shared memory, and the limits that both sides know.

use std::fmt;

use secmpi_link::wire::record::MAX_BODY;

const PAGE: usize = 4096;
/// Words that different sides write lie this far apart, since processors fetch cache lines in pairs.
const APART: usize = 128;

/// The carrier's own header, which precedes each segment on the fabric.
pub const ENVELOPE: usize = 32;
/// The room for one datagram. The longest record fits.
pub const SLOT_SIZE: usize = MAX_BODY + PAGE;
pub const MAX_SEGMENT: usize = SLOT_SIZE - ENVELOPE;
/// The device receives into the slots of the *pool*, which all ranks of the node can read.
pub const SLOTS: usize = 160;
pub const POOL_SIZE: usize = SLOTS * SLOT_SIZE;
/// The bytes that a stream may have under way.
pub const WINDOW: usize = 1 << 20;

/// The places of one ring, as offsets in a port's memory.
#[derive(Clone, Copy)]
pub struct RingLayout {
    /// The words that count the bytes which were ever put in, and ever given back.
    pub produced: usize,
    pub consumed: usize,
    pub start: usize,
    pub capacity: usize,
}

/// From the rank to the carrier. The device sends straight from it.
pub const OUTGOING: RingLayout = RingLayout { produced: 0, consumed: APART, start: PAGE, capacity: 2 << 20 };
/// From the carrier to the rank. Most of its frames only name a slot of the pool.
pub const INCOMING: RingLayout =
    RingLayout { produced: 2 * APART, consumed: 3 * APART, start: PAGE + OUTGOING.capacity, capacity: 1 << 20 };
/// The words in which each side says what it wants to be woken for.
pub const RANK_SLEEPS: usize = 4 * APART;
pub const CARRIER_SLEEPS: usize = 5 * APART;
pub const PORT_SIZE: usize = INCOMING.start + INCOMING.capacity;

/// Where the segment in a slot begins, as an offset in the pool.
pub fn segment_in_slot(slot: u16) -> usize {
    usize::from(slot) * SLOT_SIZE + ENVELOPE
}

/// A port of some node's carrier. A rank can name no other kind of place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    /// The index in the roster.
    pub node: u16,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "port {} of node {}", self.port, self.node)
    }
}

/// A rule of the rings that the other side has broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("an index is out of range")]
    Index,
    #[error("a frame is malformed")]
    Frame,
    #[error("a stream has overrun its window")]
    Window,
}
