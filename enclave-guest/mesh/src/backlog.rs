//! The packets that wait for one peer while its link is busy or down: a fair queue, much like Linux's `fq_codel`.
//!
//! Each socket's packets wait in a queue of their own, and the queues take turns. So a short message never waits
//! behind another socket's bulk data.

use std::collections::{HashMap, VecDeque};

use bytes::{Buf, BufMut, BytesMut};

use crate::packet;

/// The most bytes that wait for one socket. Linux lets a TCP socket have 4 MiB on its way, and the rest is room for
/// what it sends again during an outage.
pub const SOCKET_BACKLOG_LIMIT: usize = 6 << 20;
/// The most bytes that wait for one peer.
///
/// A loss is costly after an outage. TCP then takes the outage for the round-trip time, and may wait as long again
/// before it resends. So there is room for all that 16 sockets at full speed can have on their way.
const PEER_BACKLOG_LIMIT: usize = 16 * SOCKET_BACKLOG_LIMIT;
/// Sockets beyond this many share one queue.
const MAX_QUEUES: usize = 1024;
const SHARED_QUEUE: u32 = 0;
/// A queue's turn is over once it has sent this much.
const QUANTUM: usize = 32 << 10;
/// Each packet in a queue stands behind its length.
const LENGTH: usize = size_of::<u32>();

#[derive(Default)]
pub(crate) struct Backlog {
    /// Each socket's queue, by its ports. An empty one stays until [`Self::shrink`], so that its memory is used again.
    queues: HashMap<u32, BytesMut>,
    /// The queues that hold packets, in the order of their turns.
    turns: VecDeque<u32>,
    bytes: usize,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub fn push(&mut self, packet: &[u8]) {
        let room = LENGTH + packet.len();
        while self.bytes + room > PEER_BACKLOG_LIMIT {
            self.drop_one();
        }
        let ports = packet::ports(packet);
        let gets_own_queue = self.queues.len() < MAX_QUEUES || self.queues.contains_key(&ports);
        let key = if gets_own_queue { ports } else { SHARED_QUEUE };
        let queue = self.queues.entry(key).or_default();
        if queue.is_empty() {
            // A socket that has nothing waiting goes first.
            self.turns.push_front(key);
        }
        while queue.len() + room > SOCKET_BACKLOG_LIMIT {
            self.bytes -= pop(queue, |_| {});
        }
        queue.put_u32(packet.len() as u32);
        queue.put_slice(packet);
        self.bytes += room;
    }

    /// Passes on the packets of the queue whose turn it is.
    pub fn take_turn(&mut self, mut send: impl FnMut(&[u8])) {
        let Some(key) = self.turns.pop_front() else { return };
        let queue = self.queues.entry(key).or_default();
        let mut taken = 0;
        while taken < QUANTUM && !queue.is_empty() {
            taken += pop(queue, &mut send);
        }
        self.bytes -= taken;
        if !queue.is_empty() {
            self.turns.push_back(key);
        }
    }

    /// Drops the oldest packet of the longest queue, which slows its sender as a router's loss would.
    ///
    /// Each connection's latest packet stays. Its arrival tells TCP of the loss at once. Otherwise TCP would wait for its
    /// timer, which after an outage runs for as long as the outage has lasted.
    fn drop_one(&mut self) {
        let longest = self.queues.iter_mut().max_by_key(|(_, queue)| queue.len());
        let (&key, queue) = longest.expect("a full backlog has a queue with packets");
        self.bytes -= pop(queue, |_| {});
        if queue.is_empty() {
            self.turns.retain(|&waiting| waiting != key);
        }
    }

    /// Frees the memory of the queues that are empty.
    pub fn shrink(&mut self) {
        self.queues.retain(|_, queue| !queue.is_empty());
        self.queues.shrink_to_fit();
    }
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
            assert!(backlog.bytes <= SOCKET_BACKLOG_LIMIT);
        }
        let (short, flood): (Vec<u8>, Vec<u8>) = marks(&mut backlog).into_iter().partition(|&mark| mark == 255);
        assert_eq!(short, [255]);
        assert_eq!(flood, Vec::from_iter(96..200));
    }

    #[test]
    fn sixteen_sockets_with_full_send_buffers_lose_nothing() {
        let packets_each = (4 << 20) / 60_000 + 1;
        let mut backlog = Backlog::default();
        for socket in 0..16 {
            for _ in 0..packets_each {
                backlog.push(&from_port(1000 + socket, 7, 60_000));
            }
        }
        assert_eq!(marks(&mut backlog).len(), 16 * packets_each);
    }

    #[test]
    fn many_floods_stay_within_the_peers_limit_and_each_keeps_its_last_packet() {
        let mut backlog = Backlog::default();
        for socket in 0..40 {
            for mark in 1..=100 {
                backlog.push(&from_port(1000 + socket, mark, 60_000));
                assert!(backlog.bytes <= PEER_BACKLOG_LIMIT);
            }
        }
        let last_packets = marks(&mut backlog).into_iter().filter(|&mark| mark == 100);
        assert_eq!(last_packets.count(), 40);
    }

    #[test]
    fn sockets_beyond_the_number_of_queues_lose_nothing() {
        let sockets = 2 * MAX_QUEUES;
        let mut backlog = Backlog::default();
        for socket in 0..sockets {
            backlog.push(&from_port(1000 + socket as u16, 7, 8));
        }
        assert_eq!(backlog.queues.len(), MAX_QUEUES + 1);
        assert_eq!(marks(&mut backlog).len(), sockets);
    }
}
