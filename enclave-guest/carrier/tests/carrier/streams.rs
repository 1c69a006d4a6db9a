//! Honest carriers: order, flow control, the ends of streams, strangers, and links that fail.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use secmpi_carrier::Failure;
use secmpi_fabric::layout::{Address, SLOTS, WINDOW};
use secmpi_link::{Network, Token};
use secmpi_proto::fabric::Report;

use crate::cluster::{Cluster, PATIENCE, Rank, pattern, token_of};

const RECORD: usize = (256 << 10) + 64;

#[test]
fn a_rank_that_keeps_up_costs_one_copy_on_each_side_and_none_in_the_carriers() {
    let mut cluster = Cluster::new(2);
    let (mut a, mut b) = (cluster.rank(0), cluster.rank(1));
    let (mut at_a, mut at_b) = cluster.connect(&mut a, &mut b);
    cluster.transfer((&mut a, &mut at_a), (&mut b, &mut at_b), &pattern(9 << 20), RECORD);
    for _ in 0..2 * SLOTS {
        cluster.transfer((&mut b, &mut at_b), (&mut a, &mut at_a), &[7; 64], 64);
    }
    assert_eq!([a.fabric.bytes_copied_twice(), b.fabric.bytes_copied_twice()], [0, 0]);
    assert!(cluster.carriers.iter().all(|carrier| carrier.statistics().bytes_copied == 0));
}

#[test]
fn bytes_arrive_in_order_on_a_fabric_that_reverses_datagrams() {
    for (length, size) in [(3 << 20, 70_001), (200_000, 333)] {
        let mut cluster = Cluster::new(2);
        cluster.wire.borrow_mut().reverses = true;
        let (mut a, mut b) = (cluster.rank(0), cluster.rank(1));
        let (mut at_a, mut at_b) = cluster.connect(&mut a, &mut b);
        cluster.transfer((&mut a, &mut at_a), (&mut b, &mut at_b), &pattern(length), size);
    }
}

#[test]
fn ranks_that_do_not_read_stop_only_their_own_senders_and_lose_nothing() {
    let mut cluster = Cluster::new(2);
    let mut sender = cluster.rank(0);
    let bytes = pattern(3 * WINDOW);
    // Together they are sent more datagrams than the pool has slots, and more bytes than the sender's ring holds.
    let mut slow_ranks = Vec::new();
    for _ in 0..4 {
        let mut slow = cluster.rank(1);
        let (mut outgoing, incoming) = cluster.connect(&mut sender, &mut slow);
        assert_eq!(sender.write(&mut outgoing, &bytes, 1000), WINDOW);
        cluster.settle();
        assert_eq!(sender.write(&mut outgoing, &bytes, 1000), 0, "the window bounds what waits");
        slow_ranks.push((slow, outgoing, incoming));
    }

    let mut quick = cluster.rank(1);
    let (mut outgoing, mut incoming) = cluster.connect(&mut sender, &mut quick);
    cluster.transfer((&mut sender, &mut outgoing), (&mut quick, &mut incoming), &bytes, RECORD);

    for (mut slow, _outgoing, mut incoming) in slow_ranks {
        let mut received = slow.read(&mut incoming);
        cluster.settle();
        received.extend(slow.read(&mut incoming));
        assert!(received == bytes[..WINDOW]);
    }
}

#[test]
fn a_stream_that_is_not_read_does_not_hold_up_the_ranks_other_streams() {
    let mut cluster = Cluster::new(2);
    let (mut a, mut b) = (cluster.rank(0), cluster.rank(1));
    let (mut unread_at_a, mut unread_at_b) = cluster.connect(&mut a, &mut b);
    let (mut at_a, mut at_b) = cluster.connect(&mut a, &mut b);
    unread_at_a.write_all(b"later").unwrap();
    cluster.transfer((&mut a, &mut at_a), (&mut b, &mut at_b), &pattern(5 << 20), 10_000);
    assert_eq!(b.read(&mut unread_at_b), b"later");
}

#[test]
fn a_rank_that_never_polls_can_send_for_as_long_as_its_peer_reads() {
    let mut cluster = Cluster::new(2);
    let (mut a, mut b) = (cluster.rank(0), cluster.rank(1));
    let (mut at_a, mut at_b) = cluster.connect(&mut a, &mut b);
    let message = pattern(60_000);
    for _ in 0..4 * WINDOW / message.len() {
        assert_eq!(at_a.write(&message).unwrap(), message.len());
        cluster.settle();
        assert!(b.read(&mut at_b) == message);
    }
}

#[test]
fn a_full_stream_is_reported_when_it_has_room_again() {
    let mut cluster = Cluster::new(2);
    let (mut a, mut b) = (cluster.rank(0), cluster.rank(1));
    let (mut at_a, mut at_b) = cluster.connect(&mut a, &mut b);
    assert_eq!(a.write(&mut at_a, &pattern(2 * WINDOW), RECORD), WINDOW);
    a.fabric.watch(&at_a, Token(5), true).unwrap();
    cluster.settle();
    assert_eq!(a.poll(), []);
    b.read(&mut at_b);
    cluster.settle();
    assert_eq!(a.poll(), [Token(5)]);
}

#[test]
fn a_sleeping_rank_is_woken_by_a_segment_and_not_before() {
    let mut cluster = Cluster::new(2);
    let (mut a, mut b) = (cluster.rank(0), cluster.rank(1));
    let (mut at_a, at_b) = cluster.connect(&mut a, &mut b);
    b.fabric.watch(&at_b, Token(1), false).unwrap();
    b.fabric.wake_after(Duration::from_secs(3600)).unwrap();
    let is_woken = || {
        let mut source = [PollFd::from_borrowed_fd(b.fabric.as_fd(), PollFlags::IN)];
        rustix::event::poll(&mut source, Some(&Timespec::default())).unwrap() == 1
    };
    cluster.settle();
    assert!(!is_woken());
    at_a.write_all(b"news").unwrap();
    cluster.settle();
    assert!(is_woken());
}

#[test]
fn what_a_killed_rank_wrote_arrives_before_the_end_of_its_stream() {
    let mut cluster = Cluster::new(2);
    let socket = cluster.socket(0);
    let mut a = Rank::attach(socket.try_clone().unwrap(), 0);
    let mut b = cluster.rank(1);
    let (mut at_a, mut at_b) = cluster.connect(&mut a, &mut b);
    cluster.wire.borrow_mut().reverses = true;
    at_a.write_all(b"last words").unwrap();
    socket.shutdown(std::net::Shutdown::Both).unwrap();
    cluster.settle();
    b.poll();
    let mut received = Vec::new();
    at_b.read_to_end(&mut received).unwrap();
    assert_eq!(received, b"last words");
    assert_eq!(at_b.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[test]
fn a_dropped_stream_ends_and_a_call_to_no_port_is_refused() {
    let mut cluster = Cluster::new(2);
    let (mut a, mut b) = (cluster.rank(0), cluster.rank(1));
    let (at_a, mut at_b) = cluster.connect(&mut a, &mut b);
    drop(at_a);
    let mut astray = a.fabric.dial(&Address { node: 1, port: 999 }).unwrap();
    astray.write_all(b"call").unwrap();
    cluster.settle();
    a.poll();
    b.poll();
    assert_eq!(at_b.read(&mut [0; 8]).unwrap(), 0);
    assert_eq!(astray.read(&mut [0; 8]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn strangers_and_repeated_datagrams_are_dropped_and_keep_no_slot() {
    let mut cluster = Cluster::new(2);
    let (mut a, mut b) = (cluster.rank(0), cluster.rank(1));
    let (mut at_a, mut at_b) = cluster.connect(&mut a, &mut b);
    at_a.write_all(b"once").unwrap();
    cluster.carriers[0].poll().unwrap();
    let genuine = cluster.wire.borrow().queues[1][0].clone();
    let changed = |at: usize, bytes: &[u8]| {
        let mut datagram = genuine.clone();
        datagram[at..at + bytes.len()].copy_from_slice(bytes);
        datagram
    };
    let wrong_token = changed(0, &token_of(0).to_le_bytes());
    let unknown_kind = changed(16, &[9]);
    let unknown_node = changed(18, &[2]);
    let strange = [Vec::new(), genuine[..31].to_vec(), pattern(5000), wrong_token, unknown_kind, unknown_node];
    for _ in 0..SLOTS {
        let queue = &mut cluster.wire.borrow_mut().queues[1];
        strange.iter().for_each(|datagram| queue.push_front(datagram.clone()));
        queue.push_back(genuine.clone());
    }
    cluster.settle();
    assert_eq!(b.read(&mut at_b), b"once");
    cluster.transfer((&mut a, &mut at_a), (&mut b, &mut at_b), &pattern(2 << 20), RECORD);
    let statistics = cluster.carriers[1].statistics();
    assert_eq!((statistics.datagrams_of_strangers, statistics.bytes_copied), ((strange.len() * SLOTS) as u64, 0));
}

#[test]
fn an_outage_is_reported_and_waited_out_while_other_nodes_go_on() {
    let mut cluster = Cluster::new(3);
    let (mut a, mut b, mut c) = (cluster.rank(0), cluster.rank(1), cluster.rank(2));
    let mut neighbour = cluster.rank(0);
    let (mut at_a, mut at_b) = cluster.connect(&mut a, &mut b);
    let (mut at_neighbour, mut at_c) = cluster.connect(&mut neighbour, &mut c);
    cluster.wire.borrow_mut().cut_off = Some(1);
    at_a.write_all(b"delayed").unwrap();
    cluster.transfer((&mut neighbour, &mut at_neighbour), (&mut c, &mut at_c), &pattern(3 << 20), RECORD);

    let run = |cluster: &mut Cluster, seconds| {
        let mut reports = Vec::new();
        for _ in 0..seconds {
            cluster.settle();
            reports.extend(cluster.carriers[0].tick().unwrap());
        }
        reports
    };
    assert_eq!(run(&mut cluster, PATIENCE), [Report::Silence { node: 1, is_silent: true }]);
    cluster.wire.borrow_mut().cut_off = None;
    assert_eq!(run(&mut cluster, 3 * PATIENCE), [Report::Silence { node: 1, is_silent: false }]);
    assert_eq!(b.read(&mut at_b), b"delayed");
}

#[test]
fn a_lost_datagram_fails_the_link_once_the_patience_is_over() {
    let mut cluster = Cluster::new(2);
    let (mut a, mut b) = (cluster.rank(0), cluster.rank(1));
    let (mut at_a, mut at_b) = cluster.connect(&mut a, &mut b);
    at_a.write_all(b"lost").unwrap();
    cluster.carriers[0].poll().unwrap();
    cluster.wire.borrow_mut().queues[1].clear();
    at_a.write_all(b"after the gap").unwrap();
    let failure = (0..PATIENCE + 3).find_map(|_| {
        cluster.settle();
        cluster.carriers[0].tick().err()
    });
    assert!(matches!(failure, Some(Failure::Link { node: 1, .. })), "{failure:?}");
    assert_eq!(b.read(&mut at_b), b"");
}

#[test]
fn a_send_that_fails_names_its_node() {
    let mut cluster = Cluster::new(2);
    let mut a = cluster.rank(0);
    cluster.wire.borrow_mut().fails_sends = true;
    a.fabric.dial(&Address { node: 1, port: 1 }).unwrap().write_all(b"call").unwrap();
    let report = Report::from(cluster.try_settle().unwrap_err());
    assert_eq!(report, Report::LinkFailed { node: 1, why: "the cable is out".into() });
}
