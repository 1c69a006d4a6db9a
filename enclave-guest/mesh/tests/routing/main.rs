//! What the private network does with packets, whatever the network beneath it does.

mod heap;
mod nodes;

use etherparse::{Icmpv4Type, PacketBuilder, SlicedPacket, TransportSlice};
use secmpi_mesh::{NODE_BACKLOG_LIMIT, RESOLVER, SOCKET_BACKLOG_LIMIT, address_of};
use secmpi_proto::liveness::Loss;
use simple_dns::{CLASS, Name, Packet, Question, RCODE, TYPE};

use crate::nodes::Kind::{OfAnotherJob, Plain, Relayed, Silent};
use crate::nodes::{Fault, Node, nodes, udp, until};

/// What the nodes of a test may allocate beside their backlogs.
const ROOM_FOR_SESSIONS: usize = 4 << 20;

/// Sends `data` and demands that it is the next to arrive.
async fn deliver(nodes: &[Node], from: usize, to: usize, data: &[u8]) {
    let packet = udp(address_of(from), address_of(to), 9, data);
    nodes[from].send(&packet).await;
    assert!(nodes[to].next().await == packet);
}

/// A worker allocates its own buffer when its thread first runs. It has done so once it has refused a packet.
async fn until_workers_run(nodes: &[Node]) {
    for (index, node) in nodes.iter().enumerate() {
        let for_no_node = udp(address_of(index), [192, 0, 2, 7].into(), 9, b"word");
        for queue in &node.queues {
            queue.send(&for_no_node).await.unwrap();
            node.next().await;
        }
    }
}

#[tokio::test]
async fn an_idle_peer_costs_at_most_64_kib_even_after_bulk_traffic() {
    const PEERS: usize = 8;
    let _turn = heap::turn().await;
    let nodes = nodes(&[Plain; PEERS + 1]).await;
    until_workers_run(&nodes).await;
    let before = heap::bytes();
    for (from, to) in (1..=PEERS).flat_map(|peer| [(0, peer), (peer, 0)]) {
        for _ in 0..20 {
            deliver(&nodes, from, to, &[7; 65_000]).await;
        }
    }
    // Each end frees its buffers at a heartbeat.
    until(|| (heap::bytes() - before) / (2 * PEERS) as isize <= 64 << 10).await;
}

#[tokio::test]
async fn packets_are_carried_without_allocating() {
    const PACKETS: isize = 2000;
    let _turn = heap::turn().await;
    let nodes = nodes(&[Plain, Plain]).await;
    deliver(&nodes, 0, 1, b"first").await;
    let packet = udp(address_of(0), address_of(1), 9, &[7; 65_000]);
    let mut arrived = Vec::new();
    let before = heap::allocations();
    for _ in 0..PACKETS {
        nodes[0].send(&packet).await;
        nodes[1].receive_into(&mut arrived).await;
        assert!(arrived == packet);
    }
    // Buffers grow at first, and again after each heartbeat.
    let allocations = heap::allocations() - before;
    assert!(allocations < PACKETS / 4, "{allocations} allocations");
    assert_eq!(nodes[0].router.traffic().slow_path, 8 + 5 + PACKETS as u64 * (8 + 65_000));
}

#[tokio::test]
async fn peers_are_spread_over_the_workers_and_any_worker_sends_to_any_peer() {
    let _turn = heap::turn().await;
    let nodes = nodes(&[Plain; 3]).await;
    let mut queues = Vec::new();
    for peer in [1, 2] {
        nodes[peer].send(&udp(address_of(peer), address_of(0), 9, b"word")).await;
        queues.push(nodes[0].receive_into(&mut Vec::new()).await);
        for queue in &nodes[0].queues {
            let packet = udp(address_of(0), address_of(peer), 9, b"answer");
            queue.send(&packet).await.unwrap();
            assert_eq!(nodes[peer].next().await, packet);
        }
    }
    assert_ne!(queues[0], queues[1]);
}

#[tokio::test]
async fn a_silent_node_has_a_bounded_backlog_and_holds_up_no_other() {
    let _turn = heap::turn().await;
    let nodes = nodes(&[Plain, Plain, Silent]).await;
    let before = heap::bytes();
    let flood = udp(address_of(0), address_of(2), 9, &[7; 65_000]);
    for _ in 0..20 * SOCKET_BACKLOG_LIMIT / flood.len() {
        nodes[0].send(&flood).await;
    }
    deliver(&nodes, 0, 1, b"word").await;
    assert!(heap::bytes() - before < (SOCKET_BACKLOG_LIMIT + ROOM_FOR_SESSIONS) as isize);
}

#[tokio::test]
async fn many_silent_nodes_share_one_limit_and_hold_up_no_other() {
    let _turn = heap::turn().await;
    let nodes = nodes(&[Plain, Plain, Silent, Silent, Silent, Silent]).await;
    let before = heap::bytes();
    for silent in 2..nodes.len() {
        for port in 1..=10 {
            let flood = udp(address_of(0), address_of(silent), port, &[7; 65_000]);
            for _ in 0..SOCKET_BACKLOG_LIMIT / flood.len() {
                nodes[0].send(&flood).await;
            }
        }
    }
    deliver(&nodes, 0, 1, &[8; 65_000]).await;
    assert!(heap::bytes() - before < (NODE_BACKLOG_LIMIT + ROOM_FOR_SESSIONS) as isize);
}

#[tokio::test]
async fn a_node_cannot_send_in_anothers_name() {
    let _turn = heap::turn().await;
    let nodes = nodes(&[Plain; 3]).await;
    nodes[0].send(&udp(address_of(2), address_of(1), 9, b"forged")).await;
    deliver(&nodes, 0, 1, b"honest").await;
}

#[tokio::test]
async fn a_relay_sees_no_data_and_a_byte_that_it_alters_ends_the_session() {
    let _turn = heap::turn().await;
    let nodes = nodes(&[Plain, Relayed]).await;
    deliver(&nodes, 0, 1, &b"MARKER".repeat(1000)).await;
    deliver(&nodes, 1, 0, b"answer").await;
    let capture = nodes[1].observed().capture.take().unwrap();
    assert!(capture.len() > 6000 && !String::from_utf8_lossy(&capture).contains("MARKER"));

    nodes[1].observed().fault = Fault::Alter;
    // The packet is long, so that the middle is never a heartbeat that follows it.
    nodes[0].send(&udp(address_of(0), address_of(1), 9, &[7; 1000])).await;
    let loss = nodes[1].session().until_lost().await;
    assert!(matches!(loss, Loss::Untrusted(why) if why.contains("authentication failed")));
    assert!(nodes[1].queues.iter().all(|queue| queue.try_recv(&mut [0; 100]).is_err()));
}

#[tokio::test]
async fn the_keys_are_of_one_job() {
    let _turn = heap::turn().await;
    let nodes = nodes(&[Plain, OfAnotherJob]).await;
    nodes[0].send(&udp(address_of(0), address_of(1), 9, b"word")).await;
    until(|| !nodes[1].observed().sessions.is_empty()).await;
    assert!(matches!(nodes[1].session().until_lost().await, Loss::Untrusted(_)));
}

#[tokio::test]
async fn a_reset_connection_is_replaced() {
    let _turn = heap::turn().await;
    let nodes = nodes(&[Plain, Relayed]).await;
    deliver(&nodes, 0, 1, b"before").await;
    // The next heartbeat meets the fault.
    nodes[1].observed().fault = Fault::Reset;
    let sessions = [nodes[0].session(), nodes[1].session()];
    until(|| sessions[0].outages() == 1 && sessions.iter().all(|session| session.is_up())).await;
    deliver(&nodes, 0, 1, b"after").await;
    deliver(&nodes, 1, 0, b"answer").await;
    assert_eq!(nodes[1].observed().sessions.len(), 1);
}

#[tokio::test]
async fn a_farewell_gives_its_reason() {
    let _turn = heap::turn().await;
    for (leaving, staying) in [(0, 1), (1, 0)] {
        let nodes = nodes(&[Plain, Plain]).await;
        deliver(&nodes, 0, 1, b"word").await;
        nodes[leaving].session().close("done");
        assert_eq!(nodes[staying].session().until_lost().await, Loss::Closed("done".into()));
    }
}

#[tokio::test]
async fn what_is_for_no_node_is_refused_and_recorded() {
    let _turn = heap::turn().await;
    let nodes = nodes(&[Plain]).await;
    let node = &nodes[0];
    let mut connect = vec![0; 10];
    PacketBuilder::ipv4(address_of(0).octets(), [192, 0, 2, 7], 64)
        .tcp(1, 443, 0, 0)
        .syn()
        .write(&mut connect, &[])
        .unwrap();
    node.send(&connect).await;
    let answer = node.next().await;
    let Some(TransportSlice::Icmpv4(icmp)) = SlicedPacket::from_ip(&answer[10..]).unwrap().transport else { panic!() };
    assert!(matches!(icmp.icmp_type(), Icmpv4Type::DestinationUnreachable(_)));

    let mut query = Packet::new_query(5);
    query.questions.push(Question::new(
        Name::new("licences.example").unwrap(),
        TYPE::A.into(),
        CLASS::IN.into(),
        false,
    ));
    node.send(&udp(address_of(0), RESOLVER, 53, &query.build_bytes_vec().unwrap())).await;
    let answer = node.next().await;
    assert_eq!(Packet::parse(&answer[10 + 20 + 8..]).unwrap().rcode(), RCODE::NameError);
    until(|| node.observed().blocked.len() == 2).await;
    assert_eq!(node.observed().blocked, ["192.0.2.7:443", "licences.example:PORT"]);
}
