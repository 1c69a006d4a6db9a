//! Routers on loopback, with pairs of datagram sockets in place of the queues of each one's device.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use etherparse::PacketBuilder;
use secmpi_mesh::{Addresses, Dialler, Events, Router};
use secmpi_proto::session::SessionKind;
use secmpi_session::{Pipe, Sessions};
use secmpi_wire::{JobId, SigningKey, Suite};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixDatagram};

const QUEUES: usize = 2;

/// What the network does to the next bytes that a caller sends.
#[derive(Clone, Copy, Default)]
pub enum Fault {
    #[default]
    None,
    /// Flips a bit in the middle of them.
    Alter,
    Reset,
}

#[derive(Default)]
pub struct Observed {
    pub blocked: Vec<String>,
    pub sessions: Vec<Pipe>,
    /// All that callers have sent to this node.
    pub capture: Option<Vec<u8>>,
    pub fault: Fault,
}

pub struct Node {
    pub queues: [UnixDatagram; QUEUES],
    pub router: Router,
    observed: Arc<Mutex<Observed>>,
}

#[derive(Clone)]
struct Agent {
    router: Router,
    own: usize,
    nodes: Arc<Vec<(Arc<SigningKey>, SocketAddr)>>,
    observed: Arc<Mutex<Observed>>,
}

impl Agent {
    fn serve(&self, node: usize, pipe: Pipe) {
        self.observed.lock().unwrap().sessions.push(pipe.clone());
        self.router.serve(node, pipe);
    }

    async fn listen(self, listener: TcpListener, is_behind_relay: bool) {
        let sessions = Sessions::default();
        let key = &self.nodes[self.own].0;
        loop {
            let stream = listener.accept().await.unwrap().0;
            stream.set_nodelay(true).unwrap();
            let carrier = if is_behind_relay {
                let (near, far) = tokio::io::duplex(1 << 16);
                tokio::spawn(relay(stream, far, self.observed.clone()));
                secmpi_session::accept(near, key.clone(), |_| true).await.unwrap()
            } else {
                secmpi_session::accept(stream, key.clone(), |_| true).await.unwrap()
            };
            let node = self.nodes.iter().position(|(key, _)| key.public() == carrier.peer).unwrap();
            if let Some((_, pipe)) = sessions.admit(carrier).await.unwrap() {
                self.serve(node, pipe);
            }
        }
    }
}

impl Events for Agent {
    fn open(&self, node: usize) {
        let (peer, address) = &self.nodes[node];
        let key = self.nodes[self.own].0.clone();
        let dialler = Dialler { key, peer: peer.public(), addresses: vec![*address], detour: None };
        self.serve(node, secmpi_session::dial(SessionKind::Packets, 600, None, dialler.into_dial()));
    }

    fn blocked(&self, wanted: String) {
        self.observed.lock().unwrap().blocked.push(wanted);
    }
}

async fn relay(mut caller: TcpStream, node: tokio::io::DuplexStream, observed: Arc<Mutex<Observed>>) {
    let (mut from_caller, mut to_caller) = caller.split();
    let (mut from_node, mut to_node) = tokio::io::split(node);
    let inward = async {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from_caller.read(&mut buffer).await {
            let fault = {
                let mut observed = observed.lock().unwrap();
                observed.capture.get_or_insert_default().extend(&buffer[..length]);
                std::mem::take(&mut observed.fault)
            };
            match fault {
                Fault::None => {}
                Fault::Alter => buffer[length / 2] ^= 1,
                Fault::Reset => return,
            }
            let _ = to_node.write_all(&buffer[..length]).await;
        }
    };
    tokio::select! {
        () = inward => {}
        _ = tokio::io::copy(&mut from_node, &mut to_caller) => {}
    }
}

#[derive(Clone, Copy)]
pub enum Kind {
    Plain,
    /// It never answers.
    Silent,
    /// Its connections pass through a relay, which records them and can cause a [`Fault`].
    Relayed,
    OfAnotherJob,
}

pub async fn nodes(kinds: &[Kind]) -> Vec<Node> {
    let mut listeners = Vec::new();
    for _ in kinds {
        listeners.push(TcpListener::bind("127.0.0.1:0").await.unwrap());
    }
    let identity = |listener: &TcpListener| (Arc::new(SigningKey::generate().unwrap()), listener.local_addr().unwrap());
    let nodes = Arc::new(Vec::from_iter(listeners.iter().map(identity)));
    let job = JobId::random();
    let start = |(own, listener): (usize, TcpListener)| {
        let kind = kinds[own];
        let mut inner_ends = Vec::new();
        let queues = [(); QUEUES].map(|()| {
            let (outer, inner) = UnixDatagram::pair().unwrap();
            inner_ends.push(inner.into_std().unwrap().into());
            outer
        });
        let addresses = Addresses { nodes: kinds.len(), ..Addresses::default() };
        let job = if matches!(kind, Kind::OfAnotherJob) { JobId::random() } else { job };
        let router = Router::new(inner_ends, addresses, job, Suite::default()).unwrap();
        let agent = Agent { router: router.clone(), own, nodes: nodes.clone(), observed: Arc::default() };
        let node = Node { queues, router: router.clone(), observed: agent.observed.clone() };
        let events = agent.clone();
        tokio::spawn(async move { router.run(events).await });
        tokio::spawn(async move {
            if matches!(kind, Kind::Silent) {
                std::future::pending::<()>().await;
            }
            agent.listen(listener, matches!(kind, Kind::Relayed)).await;
        });
        node
    };
    listeners.into_iter().enumerate().map(start).collect()
}

pub fn udp(from: Ipv4Addr, to: Ipv4Addr, port: u16, data: &[u8]) -> Vec<u8> {
    let mut packet = vec![0; 10];
    PacketBuilder::ipv4(from.octets(), to.octets(), 64).udp(1000, port).write(&mut packet, data).unwrap();
    packet
}

pub async fn until(condition: impl Fn() -> bool) {
    for _ in 0..6000 {
        if condition() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("the condition never held");
}

impl Node {
    pub fn observed(&self) -> std::sync::MutexGuard<'_, Observed> {
        self.observed.lock().unwrap()
    }

    pub fn session(&self) -> Pipe {
        self.observed().sessions[0].clone()
    }

    pub async fn send(&self, packet: &[u8]) {
        self.queues[0].send(packet).await.unwrap();
    }

    /// Returns the queue that the packet came from.
    pub async fn receive_into(&self, packet: &mut Vec<u8>) -> usize {
        packet.clear();
        packet.reserve(1 << 16);
        loop {
            let queue = tokio::select! {
                _ = self.queues[0].readable() => 0,
                _ = self.queues[1].readable() => 1,
            };
            if self.queues[queue].try_recv_buf(packet).is_ok() {
                return queue;
            }
        }
    }

    pub async fn next(&self) -> Vec<u8> {
        let mut packet = Vec::new();
        self.receive_into(&mut packet).await;
        packet
    }
}
