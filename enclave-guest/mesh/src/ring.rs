//! Packets in the order of their arrival, in one buffer that changes its size only when it is told to.

use std::collections::VecDeque;

use bytes::Buf;

use crate::packet::MAX_PACKET;

/// Each packet stands behind its length.
const LENGTH: usize = size_of::<u32>();

#[derive(Default)]
pub(crate) struct Ring {
    bytes: VecDeque<u8>,
    /// The memory that it has, in bytes.
    size: usize,
}

impl Ring {
    /// What a packet takes of a ring's size.
    pub fn room_for(packet: &[u8]) -> usize {
        LENGTH + packet.len()
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// What its packets take of its size.
    pub fn filled(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Drops the oldest packets until the rest fit.
    pub fn resize(&mut self, size: usize) {
        self.drop_down_to(size);
        self.bytes.shrink_to(size);
        self.bytes.reserve_exact(size - self.filled());
        self.size = size;
    }

    /// Drops the oldest packets to make room. A packet that is larger than the whole ring is dropped itself.
    pub fn push(&mut self, packet: &[u8]) {
        let Some(room_for_others) = self.size.checked_sub(Self::room_for(packet)) else { return };
        self.drop_down_to(room_for_others);
        self.bytes.extend(&(packet.len() as u32).to_be_bytes());
        self.bytes.extend(packet);
    }

    /// Passes the oldest packet to `take`. The ring must not be empty.
    pub fn pop(&mut self, take: impl FnOnce(&[u8])) {
        let length = self.bytes.get_u32() as usize;
        if let Some(packet) = self.bytes.chunk().get(..length) {
            take(packet);
            self.bytes.advance(length);
        } else {
            // It wraps round the buffer's end.
            let packet = &mut [0; MAX_PACKET][..length];
            self.bytes.copy_to_slice(packet);
            take(packet);
        }
    }

    fn drop_down_to(&mut self, filled: usize) {
        while self.filled() > filled {
            let length = self.bytes.get_u32() as usize;
            self.bytes.advance(length);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packet(number: usize) -> Vec<u8> {
        Vec::from_iter((0..number % 97).map(|index| (number + index) as u8))
    }

    #[test]
    fn packets_come_out_whole_wherever_they_wrap_and_the_buffer_keeps_its_size() {
        let mut ring = Ring::default();
        ring.resize(331);
        ring.push(&packet(0));
        for number in 1..5000 {
            ring.push(&packet(number));
            ring.pop(|oldest| assert_eq!(oldest, packet(number - 1)));
        }
        assert_eq!(ring.bytes.capacity(), 331);
    }

    #[test]
    fn a_ring_that_shrinks_keeps_its_latest_packets_and_frees_the_rest_of_its_memory() {
        let mut ring = Ring::default();
        ring.resize(1000);
        for mark in 0..10 {
            ring.push(&[mark; 96]);
        }
        ring.resize(250);
        ring.push(&[10; 250]);
        assert_eq!(ring.bytes.capacity(), 250);
        for mark in [8, 9] {
            ring.pop(|oldest| assert_eq!(oldest, [mark; 96]));
        }
        assert!(ring.is_empty());
    }
}
