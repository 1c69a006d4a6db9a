//! Routers on loopback, with a pair of datagram sockets in place of each one's device.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use etherparse::{Icmpv4Type, PacketBuilder, SlicedPacket, TransportSlice};
use secmpi_mesh::{Addresses, Dialler, Events, RESOLVER, Router, address_of};
use secmpi_proto::session::SessionKind;
use secmpi_session::{Pipe, Sessions, WINDOW};
use secmpi_wire::SigningKey;
use simple_dns::{CLASS, Name, Packet, Question, RCODE, TYPE};
use tokio::net::{TcpListener, UnixDatagram};

thread_local! {
    /// Each test has one thread.
    static HELD: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.set(HELD.get() + layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Node {
    device: UnixDatagram,
    blocked: Arc<Mutex<Vec<String>>>,
}

struct Agent {
    router: Router,
    own: usize,
    nodes: Arc<Vec<(Arc<SigningKey>, SocketAddr)>>,
    blocked: Arc<Mutex<Vec<String>>>,
}

impl Events for Agent {
    fn open(&self, node: usize) -> Pipe {
        let (key, (peer, address)) = (self.nodes[self.own].0.clone(), &self.nodes[node]);
        let dialler = Dialler { key, peer: peer.public(), addresses: vec![*address], detour: None };
        let pipe = secmpi_session::dial(SessionKind::Packets, 600, None, dialler.into_dial());
        let (router, served) = (self.router.clone(), pipe.clone());
        tokio::spawn(async move { router.serve(node, &served).await });
        pipe
    }

    fn blocked(&self, wanted: String) {
        self.blocked.lock().unwrap().push(wanted);
    }
}

/// Nodes from `silent` on never answer.
async fn nodes(count: usize, silent: usize) -> Vec<Node> {
    let mut listeners = Vec::new();
    for _ in 0..count {
        listeners.push(TcpListener::bind("127.0.0.1:0").await.unwrap());
    }
    let identity = |listener: &TcpListener| (Arc::new(SigningKey::generate().unwrap()), listener.local_addr().unwrap());
    let nodes = Arc::new(Vec::from_iter(listeners.iter().map(identity)));
    let start = |(own, listener): (usize, TcpListener)| {
        let (device, inner) = UnixDatagram::pair().unwrap();
        let addresses = Addresses { nodes: count, ..Addresses::default() };
        let (router, blocked) = (Router::new(inner.into_std().unwrap().into(), addresses).unwrap(), Arc::default());
        let agent = Agent { router: router.clone(), own, nodes: nodes.clone(), blocked: Arc::clone(&blocked) };
        tokio::spawn(async move { agent.router.clone().run(agent).await });
        let (nodes, sessions) = (nodes.clone(), Sessions::default());
        tokio::spawn(async move {
            if own >= silent {
                std::future::pending::<()>().await;
            }
            loop {
                let stream = listener.accept().await.unwrap().0;
                let carrier = secmpi_session::accept(stream, nodes[own].0.clone(), |_| true).await.unwrap();
                let node = nodes.iter().position(|(key, _)| key.public() == carrier.peer).unwrap();
                let (router, (_, pipe)) = (router.clone(), sessions.admit(carrier).await.unwrap().unwrap());
                tokio::spawn(async move { router.serve(node, &pipe).await });
            }
        });
        Node { device, blocked }
    };
    listeners.into_iter().enumerate().map(start).collect()
}

fn udp(from: Ipv4Addr, to: Ipv4Addr, port: u16, data: &[u8]) -> Vec<u8> {
    let mut message = vec![0; 10];
    PacketBuilder::ipv4(from.octets(), to.octets(), 64).udp(1000, port).write(&mut message, data).unwrap();
    message
}

impl Node {
    async fn next(&self) -> Vec<u8> {
        let mut message = Vec::with_capacity(1 << 16);
        self.device.recv_buf(&mut message).await.unwrap();
        message
    }
}

#[tokio::test]
async fn an_idle_peer_costs_at_most_64_kib_even_after_bulk_traffic() {
    const PEERS: usize = 8;
    let (nodes, before) = (nodes(PEERS + 1, usize::MAX).await, HELD.get());
    for (from, to) in (1..=PEERS).flat_map(|peer| [(0, peer), (peer, 0)]) {
        let message = udp(address_of(from), address_of(to), 9, &[7; 65_000]);
        for _ in 0..20 {
            nodes[from].device.send(&message).await.unwrap();
            assert!(nodes[to].next().await == message);
        }
    }
    // Each end keeps what it sent until the next heartbeat tells it of the other's count.
    let each_end = || (HELD.get() - before) / (2 * PEERS) as isize;
    for _ in 0..600 {
        if each_end() > 64 << 10 {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
    assert!(each_end() <= 64 << 10, "{} bytes", each_end());
}

#[tokio::test]
async fn a_silent_node_grows_no_queue_and_holds_up_no_other() {
    let (nodes, before) = (nodes(3, 2).await, HELD.get());
    let flood = udp(address_of(0), address_of(2), 9, &[7; 65_000]);
    for _ in 0..10 * WINDOW / flood.len() {
        nodes[0].device.send(&flood).await.unwrap();
    }
    let message = udp(address_of(0), address_of(1), 9, b"word");
    nodes[0].device.send(&message).await.unwrap();
    assert_eq!(nodes[1].next().await, message);
    assert!(HELD.get() - before < (WINDOW + WINDOW / 4) as isize);
}

#[tokio::test]
async fn a_node_cannot_send_in_anothers_name() {
    let nodes = nodes(3, 3).await;
    let [forged, honest] = [2, 0].map(|from| udp(address_of(from), address_of(1), 9, b"word"));
    for message in [&forged, &honest] {
        nodes[0].device.send(message).await.unwrap();
    }
    assert_eq!(nodes[1].next().await, honest);
}

#[tokio::test]
async fn what_is_for_no_node_is_refused_and_recorded() {
    let nodes = nodes(1, 1).await;
    let node = &nodes[0];
    let mut connect = vec![0; 10];
    PacketBuilder::ipv4(address_of(0).octets(), [192, 0, 2, 7], 64)
        .tcp(1, 443, 0, 0)
        .syn()
        .write(&mut connect, &[])
        .unwrap();
    node.device.send(&connect).await.unwrap();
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
    node.device.send(&udp(address_of(0), RESOLVER, 53, &query.build_bytes_vec().unwrap())).await.unwrap();
    let answer = node.next().await;
    assert_eq!(Packet::parse(&answer[10 + 20 + 8..]).unwrap().rcode(), RCODE::NameError);
    assert_eq!(*node.blocked.lock().unwrap(), ["192.0.2.7:443", "licences.example:PORT"]);
}
