//! A ring of frames with one producer and one consumer, of which each keeps its own position in private memory.
//!
//! A frame begins on a cache line and never wraps round. It has a header, room for the carrier's envelope, and then
//! its segment, if it has one.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::layout::{Address, ENVELOPE, MAX_SEGMENT, RingLayout, SLOTS, Violation};
use crate::shared::SharedMemory;

const HEADER: usize = 16;
const ALIGNMENT: usize = 64;

/// Fills the rest of the ring, where the next frame does not fit.
const PADDING: u16 = 1;
const SEGMENT: u16 = 2;
const LENT: u16 = 3;
const GONE: u16 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A segment for `peer`, or from it, which lies in the ring.
    Segment { peer: Address, length: usize },
    /// A segment from `peer`, which lies in the pool. The slot is the rank's until it releases the frame.
    Lent { peer: Address, length: usize, slot: u16 },
    /// That port is closed, and all that it sent has been delivered.
    Gone { peer: Address },
}

impl Frame {
    #[inline]
    fn encode(self) -> [u8; HEADER] {
        let (kind, peer, slot, length) = match self {
            Self::Segment { peer, length } => (SEGMENT, peer, 0, length),
            Self::Lent { peer, length, slot } => (LENT, peer, slot, length),
            Self::Gone { peer } => (GONE, peer, 0, 0),
        };
        let mut bytes = [0; HEADER];
        bytes[0..2].copy_from_slice(&kind.to_le_bytes());
        bytes[2..4].copy_from_slice(&peer.node.to_le_bytes());
        bytes[4..6].copy_from_slice(&peer.port.to_le_bytes());
        bytes[6..8].copy_from_slice(&slot.to_le_bytes());
        bytes[8..12].copy_from_slice(&(length as u32).to_le_bytes());
        bytes
    }

    /// Returns `None` for padding.
    #[inline]
    fn decode(bytes: [u8; HEADER]) -> Result<Option<Self>, Violation> {
        let field = |at: usize| u16::from_le_bytes([bytes[at], bytes[at + 1]]);
        let peer = Address { node: field(2), port: field(4) };
        let slot = field(6);
        let length = u32::from_le_bytes([bytes[8], bytes[9], bytes[10], bytes[11]]) as usize;
        match field(0) {
            PADDING => Ok(None),
            SEGMENT if length <= MAX_SEGMENT => Ok(Some(Self::Segment { peer, length })),
            LENT if length <= MAX_SEGMENT && usize::from(slot) < SLOTS => Ok(Some(Self::Lent { peer, length, slot })),
            GONE => Ok(Some(Self::Gone { peer })),
            _ => Err(Violation::Frame),
        }
    }

    /// The room that it takes in the ring.
    #[inline]
    fn size(self) -> usize {
        match self {
            Self::Segment { length, .. } => size_with(length),
            Self::Lent { .. } | Self::Gone { .. } => size_with(0),
        }
    }
}

#[inline]
fn size_with(segment: usize) -> usize {
    (HEADER + ENVELOPE + segment).next_multiple_of(ALIGNMENT)
}

/// The offset of a position in the port's memory, and the room from there to the ring's end.
#[inline]
fn locate(layout: &RingLayout, position: u64) -> (usize, usize) {
    // A ring's capacity is a power of two.
    let within = position as usize & (layout.capacity - 1);
    (layout.start + within, layout.capacity - within)
}

pub struct Producer {
    memory: Rc<SharedMemory>,
    layout: RingLayout,
    produced: u64,
    /// As last read from the consumer.
    consumed: u64,
}

impl Producer {
    pub fn new(memory: Rc<SharedMemory>, layout: RingLayout) -> Self {
        Self { memory, layout, produced: 0, consumed: 0 }
    }

    /// The position after the last frame.
    #[inline]
    pub fn position(&self) -> u64 {
        self.produced
    }

    /// The position up to which the consumer has released frames.
    #[inline]
    pub fn released(&mut self) -> Result<u64, Violation> {
        let claimed = self.memory.word(self.layout.consumed).load(Acquire);
        if !(self.consumed..=self.produced).contains(&claimed) {
            return Err(Violation::Index);
        }
        self.consumed = claimed;
        Ok(claimed)
    }

    /// Whether a frame with a segment of this length would fit now.
    #[inline]
    pub fn has_room(&mut self, segment: usize) -> Result<bool, Violation> {
        self.has_room_for(size_with(segment))
    }

    #[inline]
    fn has_room_for(&mut self, size: usize) -> Result<bool, Violation> {
        let (_, until_end) = locate(&self.layout, self.produced);
        let padding = if size > until_end { until_end } else { 0 };
        let end = self.produced + (padding + size) as u64;
        let capacity = self.layout.capacity as u64;
        Ok(end <= self.consumed + capacity || end <= self.released()? + capacity)
    }

    /// Appends a frame, whose segment is made of `parts`. Returns whether there was room.
    #[inline]
    pub fn push(&mut self, frame: Frame, parts: &[&[u8]]) -> Result<bool, Violation> {
        let size = frame.size();
        if !self.has_room_for(size)? {
            return Ok(false);
        }
        let (mut start, until_end) = locate(&self.layout, self.produced);
        if size > until_end {
            self.memory.write(start, &PADDING.to_le_bytes());
            self.produced += until_end as u64;
            start = self.layout.start;
        }
        self.memory.write(start, &frame.encode());
        let mut at = start + HEADER + ENVELOPE;
        for part in parts {
            self.memory.write(at, part);
            at += part.len();
        }
        debug_assert!(at <= start + size);
        self.produced += size as u64;
        self.memory.word(self.layout.produced).store(self.produced, Release);
        Ok(true)
    }
}

pub struct Consumer {
    memory: Rc<SharedMemory>,
    layout: RingLayout,
    /// As last read from the producer.
    produced: u64,
    taken: u64,
    released: u64,
}

impl Consumer {
    pub fn new(memory: Rc<SharedMemory>, layout: RingLayout) -> Self {
        Self { memory, layout, produced: 0, taken: 0, released: 0 }
    }

    /// The position after the last frame that was taken.
    #[inline]
    pub fn position(&self) -> u64 {
        self.taken
    }

    /// The next frame, and the offset of its segment in the port's memory. The frame stays until it is released.
    #[inline]
    pub fn take(&mut self) -> Result<Option<(Frame, usize)>, Violation> {
        loop {
            if self.taken == self.produced {
                self.read_index()?;
            }
            if self.taken == self.produced {
                return Ok(None);
            }
            let (start, until_end) = locate(&self.layout, self.taken);
            let frame = Frame::decode(self.memory.read_array(start))?;
            let size = frame.map_or(until_end, Frame::size);
            if size > until_end || size as u64 > self.produced - self.taken {
                return Err(Violation::Frame);
            }
            self.taken += size as u64;
            if let Some(frame) = frame {
                return Ok(Some((frame, start + HEADER + ENVELOPE)));
            }
        }
    }

    #[inline]
    fn read_index(&mut self) -> Result<(), Violation> {
        let claimed = self.memory.word(self.layout.produced).load(Acquire);
        let is_in_range = (self.taken..=self.released + self.layout.capacity as u64).contains(&claimed);
        if !is_in_range || !claimed.is_multiple_of(ALIGNMENT as u64) {
            return Err(Violation::Index);
        }
        self.produced = claimed;
        Ok(())
    }

    /// Gives back all frames before `position`. Returns whether there were any.
    #[inline]
    pub fn release(&mut self, position: u64) -> bool {
        let is_news = position > self.released;
        if is_news {
            self.released = position;
            self.memory.word(self.layout.consumed).store(position, Release);
        }
        is_news
    }
}
