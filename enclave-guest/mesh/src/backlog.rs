//! The packets that wait for one peer while its link is busy or down: a fair queue, much like Linux's `fq_codel`.
//!
//! Each socket's packets wait in a queue of their own, and the queues take turns. So a short message never waits
//! behind another socket's bulk data.

use std::collections::{HashMap, VecDeque};

use crate::budget::Share;
use crate::packet;
use crate::ring::Ring;

/// The most memory that one socket's queue takes. Linux lets a TCP socket have 4 MiB on its way, and the rest is room
/// for what it sends again during an outage.
pub const SOCKET_BACKLOG_LIMIT: usize = 6 << 20;
/// Sockets beyond this many share one queue.
const MAX_QUEUES: usize = 1024;
const SHARED_QUEUE: u32 = 0;
/// A queue's turn is over once it has sent this much.
const QUANTUM: usize = 32 << 10;

pub(crate) struct Backlog {
    /// Each socket's queue, by its ports. An empty one stays until [`Self::shrink`], so that its memory is used again.
    queues: HashMap<u32, Ring>,
    /// The queues that hold packets, in the order of their turns.
    turns: VecDeque<u32>,
    /// Counts the sizes of the queues.
    memory: Share,
}

impl Backlog {
    pub fn new(memory: Share) -> Self {
        Self { queues: HashMap::new(), turns: VecDeque::new(), memory }
    }

    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    /// A queue that cannot grow drops its oldest packets, which slows its sender as a router's loss would.
    ///
    /// The latest packet stays. Its arrival tells TCP of the loss at once. Otherwise TCP would wait for its timer, which
    /// after an outage runs for as long as the outage has lasted.
    pub fn push(&mut self, packet: &[u8]) {
        let ports = packet::ports(packet);
        let gets_own_queue = self.queues.len() < MAX_QUEUES || self.queues.contains_key(&ports);
        let key = if gets_own_queue { ports } else { SHARED_QUEUE };
        // It stands aside, so that the memory for it is taken from the others only.
        let mut queue = self.queues.remove(&key).unwrap_or_default();
        let was_empty = queue.is_empty();

        let needed = queue.filled() + Ring::room_for(packet);
        if needed > queue.size() {
            self.try_to_grow(&mut queue, needed.next_power_of_two().min(SOCKET_BACKLOG_LIMIT));
        }
        queue.push(packet);

        if was_empty && !queue.is_empty() {
            // A socket that had nothing waiting goes first.
            self.turns.push_front(key);
        }
        self.queues.insert(key, queue);
    }

    /// Passes on the packets of the queue whose turn it is.
    pub fn take_turn(&mut self, mut send: impl FnMut(&[u8])) {
        let Some(key) = self.turns.pop_front() else { return };
        let queue = self.queues.entry(key).or_default();
        let filled_before = queue.filled();
        while filled_before - queue.filled() < QUANTUM && !queue.is_empty() {
            queue.pop(&mut send);
        }
        if !queue.is_empty() {
            self.turns.push_back(key);
        }
    }

    /// Frees the memory of the queues that are empty.
    pub fn shrink(&mut self) {
        self.remove_empty_queues();
        self.queues.shrink_to_fit();
    }

    fn try_to_grow(&mut self, queue: &mut Ring, size: usize) {
        let growth = size - queue.size();
        if growth == 0 {
            return;
        }
        while !self.memory.try_take(growth) {
            let has_freed_some = self.remove_empty_queues() > 0 || self.halve_largest_queue_above(size);
            if !has_freed_some {
                return;
            }
        }
        queue.resize(size);
    }

    /// Returns the memory that they had.
    fn remove_empty_queues(&mut self) -> usize {
        let empty = self.queues.extract_if(|_, queue| queue.is_empty());
        let freed = empty.map(|(_, queue)| queue.size()).sum();
        self.memory.give_back(freed);
        freed
    }

    /// Returns whether a queue was larger than `size`.
    fn halve_largest_queue_above(&mut self, size: usize) -> bool {
        let larger = self.queues.iter_mut().filter(|(_, queue)| queue.size() > size);
        let Some((&key, queue)) = larger.max_by_key(|(_, queue)| queue.size()) else { return false };
        let half = queue.size() / 2;
        self.memory.give_back(queue.size() - half);
        queue.resize(half);
        if queue.is_empty() {
            self.turns.retain(|&waiting| waiting != key);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::budget::{Budget, NODE_BACKLOG_LIMIT, PEER_RESERVE};

    /// The backlog of a node's only peer.
    fn alone() -> Backlog {
        Backlog::new(Budget::default().share())
    }

    fn memory(backlog: &Backlog) -> usize {
        backlog.queues.values().map(Ring::size).sum()
    }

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
        let mut backlog = alone();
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
        let mut backlog = alone();
        backlog.push(&from_port(1001, 255, 8));
        for mark in 0..200 {
            backlog.push(&from_port(1000, mark, 60_000));
            assert!(backlog.queues.values().all(|queue| queue.size() <= SOCKET_BACKLOG_LIMIT));
        }
        let (short, flood): (Vec<u8>, Vec<u8>) = marks(&mut backlog).into_iter().partition(|&mark| mark == 255);
        assert_eq!(short, [255]);
        assert_eq!(flood, Vec::from_iter(96..200));
    }

    #[test]
    fn sixteen_sockets_with_full_send_buffers_lose_nothing() {
        let packets_each = (4 << 20) / 60_000 + 1;
        let mut backlog = alone();
        for socket in 0..16 {
            for _ in 0..packets_each {
                backlog.push(&from_port(1000 + socket, 7, 60_000));
            }
        }
        assert_eq!(marks(&mut backlog).len(), 16 * packets_each);
    }

    #[test]
    fn many_floods_stay_within_the_limit_and_each_keeps_its_last_packet() {
        let mut backlog = alone();
        for socket in 0..40 {
            for mark in 1..=100 {
                backlog.push(&from_port(1000 + socket, mark, 60_000));
                assert!(memory(&backlog) <= NODE_BACKLOG_LIMIT);
            }
        }
        let last_packets = marks(&mut backlog).into_iter().filter(|&mark| mark == 100);
        assert_eq!(last_packets.count(), 40);
    }

    fn flood(backlog: &mut Backlog, sockets: u16) {
        for socket in 0..sockets {
            let packet = from_port(1000 + socket, 7, 60_000);
            (0..100).for_each(|_| backlog.push(&packet));
        }
    }

    #[test]
    fn floods_to_many_peers_share_one_limit_and_leave_room_for_a_short_message() {
        let budget = Budget::default();
        let mut backlogs = Vec::from_iter((0..12).map(|_| Backlog::new(budget.share())));
        backlogs.iter_mut().for_each(|backlog| flood(backlog, 20));
        assert!(backlogs.iter().map(memory).sum::<usize>() <= NODE_BACKLOG_LIMIT + backlogs.len() * PEER_RESERVE);
        for backlog in &mut backlogs {
            backlog.push(&from_port(2000, 21, 8));
            assert_eq!(marks(backlog)[0], 21);
        }
    }

    #[test]
    fn the_memory_of_sockets_that_have_sent_all_serves_other_sockets_and_peers() {
        let budget = Budget::default();
        let [mut first, mut second] = [(); 2].map(|()| Backlog::new(budget.share()));
        flood(&mut first, 40);
        marks(&mut first);
        for _ in 0..100 {
            first.push(&from_port(2000, 7, 60_000));
        }
        assert_eq!(marks(&mut first).len(), 100);

        flood(&mut first, 40);
        marks(&mut first);
        first.shrink();
        flood(&mut second, 16);
        assert_eq!(marks(&mut second).len(), 16 * 100);
    }

    #[test]
    fn sockets_beyond_the_number_of_queues_lose_nothing() {
        let sockets = 2 * MAX_QUEUES;
        let mut backlog = alone();
        for socket in 0..sockets {
            backlog.push(&from_port(1000 + socket as u16, 7, 8));
        }
        assert_eq!(backlog.queues.len(), MAX_QUEUES + 1);
        assert_eq!(marks(&mut backlog).len(), sockets);
    }
}
