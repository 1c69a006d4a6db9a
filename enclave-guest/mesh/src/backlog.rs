//! The packets that wait for one peer while its link is busy or down: a fair queue, much like Linux's `fq_codel`.
//!
//! Each socket's packets wait in a queue of their own, and the queues take turns. So a short message never waits
//! behind another socket's bulk data.

use std::collections::VecDeque;

use bytes::{Buf, BufMut, BytesMut};

use crate::packet;

/// The most bytes that wait for one peer. It is as much as Linux lets one TCP socket have on its way.
pub const BACKLOG_LIMIT: usize = 4 << 20;
/// Sockets are spread over this many queues by their ports.
const QUEUES: usize = 64;
/// A queue's turn is over once it has sent this much.
const QUANTUM: usize = 32 << 10;
/// Each packet in a queue stands behind its length.
const LENGTH: usize = size_of::<u32>();

#[derive(Default)]
pub(crate) struct Backlog {
    /// Empty until a packet has had to wait.
    queues: Vec<BytesMut>,
    /// The queues that hold packets, in the order of their turns.
    turns: VecDeque<usize>,
    bytes: usize,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub fn push(&mut self, packet: &[u8]) {
        while self.bytes + LENGTH + packet.len() > BACKLOG_LIMIT {
            self.drop_one();
        }
        self.queues.resize_with(QUEUES, BytesMut::new);
        let index = queue_for(packet);
        let queue = &mut self.queues[index];
        if queue.is_empty() {
            // A socket that has nothing waiting goes first.
            self.turns.push_front(index);
        }
        queue.put_u32(packet.len() as u32);
        queue.put_slice(packet);
        self.bytes += LENGTH + packet.len();
    }

    /// Passes on the packets of the queue whose turn it is.
    pub fn take_turn(&mut self, mut send: impl FnMut(&[u8])) {
        let Some(index) = self.turns.pop_front() else { return };
        let queue = &mut self.queues[index];
        let mut taken = 0;
        while taken < QUANTUM && !queue.is_empty() {
            taken += pop(queue, &mut send);
        }
        self.bytes -= taken;
        if !queue.is_empty() {
            self.turns.push_back(index);
        }
    }

    /// Drops the oldest packet of the longest queue, which slows its sender as a router's loss would.
    ///
    /// During an outage this keeps each connection's latest retransmission. It arrives as soon as the link is back, so
    /// the connection need not wait for its timer, which by then runs for minutes.
    fn drop_one(&mut self) {
        let longest = self.turns.iter().copied().max_by_key(|&index| self.queues[index].len());
        let longest = longest.expect("a full backlog has a queue with packets");
        self.bytes -= pop(&mut self.queues[longest], |_| {});
        if self.queues[longest].is_empty() {
            self.turns.retain(|&index| index != longest);
        }
    }

    /// Frees the memory of the queues that are empty.
    pub fn shrink(&mut self) {
        for queue in self.queues.iter_mut().filter(|queue| queue.is_empty()) {
            *queue = BytesMut::new();
        }
    }
}

fn queue_for(packet: &[u8]) -> usize {
    // Fibonacci hashing: the product's top bits depend on both ports.
    let hash = packet::ports(packet).wrapping_mul(0x9e37_79b9);
    (hash >> (u32::BITS - QUEUES.ilog2())) as usize
}

/// Passes the queue's first packet to `take`. Returns the room that it had taken.
fn pop(queue: &mut BytesMut, take: impl FnOnce(&[u8])) -> usize {
    let length = queue.get_u32() as usize;
    take(&queue[..length]);
    queue.advance(length);
    LENGTH + length
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A packet from `port`, whose data is `length` bytes of `mark`.
    fn from_port(port: u16, mark: u8, length: usize) -> Vec<u8> {
        let mut packet = vec![0; 10];
        let builder = etherparse::PacketBuilder::ipv4([1; 4], [2; 4], 64).udp(port, 9);
        builder.write(&mut packet, &vec![mark; length]).unwrap();
        packet
    }

    fn marks(backlog: &mut Backlog) -> Vec<u8> {
        let mut marks = Vec::new();
        while !backlog.is_empty() {
            backlog.take_turn(|packet| marks.push(*packet.last().unwrap()));
        }
        marks
    }

    #[test]
    fn a_short_message_overtakes_bulk_data_and_each_socket_keeps_its_order() {
        let mut backlog = Backlog::default();
        for mark in [1, 2, 3] {
            backlog.push(&from_port(1000, mark, 60_000));
        }
        for mark in [11, 12] {
            backlog.push(&from_port(1001, mark, 60_000));
        }
        backlog.push(&from_port(1002, 21, 8));
        assert_eq!(marks(&mut backlog), [21, 11, 1, 12, 2, 3]);
    }

    #[test]
    fn a_flood_costs_its_own_oldest_packets_and_no_other_sockets() {
        let mut backlog = Backlog::default();
        backlog.push(&from_port(1001, 255, 8));
        for mark in 0..200 {
            backlog.push(&from_port(1000, mark, 60_000));
            assert!(backlog.bytes <= BACKLOG_LIMIT);
        }
        let (short, flood): (Vec<u8>, Vec<u8>) = marks(&mut backlog).into_iter().partition(|&mark| mark == 255);
        assert_eq!(short, [255]);
        assert_eq!(flood, Vec::from_iter(131..200));
    }
}
