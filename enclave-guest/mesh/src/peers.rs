//! What all workers share: an outbox for each node, and the way to the agent's own thread.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use secmpi_proto::status::Traffic;
use tokio::sync::mpsc::{Receiver, Sender, UnboundedReceiver, UnboundedSender, channel, unbounded_channel};

use crate::addresses::Addresses;
use crate::budget::Budget;
use crate::outbox::Outbox;

/// A job that scans the Internet must not fill the agent's memory with what it tried.
const BLOCKED_QUEUE: usize = 64;

/// What a worker needs the agent to do.
pub(crate) enum Request {
    /// Begin a session with this node. It is asked at most once for each.
    Open(usize),
    Fail(io::Error),
}

pub(crate) struct Inbox {
    pub requests: UnboundedReceiver<Request>,
    pub blocked: Receiver<String>,
}

pub(crate) struct Peers {
    pub addresses: Arc<Addresses>,
    nodes: Vec<Peer>,
    budget: Budget,
    requests: UnboundedSender<Request>,
    blocked: Sender<String>,
}

#[derive(Default)]
struct Peer {
    outbox: OnceLock<Arc<Outbox>>,
    has_session: AtomicBool,
}

impl Peers {
    pub fn new(addresses: Addresses) -> (Self, Inbox) {
        let nodes = (0..addresses.nodes).map(|_| Peer::default()).collect();
        let (requests, request_queue) = unbounded_channel();
        let (blocked, blocked_queue) = channel(BLOCKED_QUEUE);
        let peers = Self { addresses: Arc::new(addresses), nodes, budget: Budget::default(), requests, blocked };
        (peers, Inbox { requests: request_queue, blocked: blocked_queue })
    }

    /// Where the packets for `node` go. The first of them asks for a session.
    pub fn outbox(&self, node: usize) -> &Outbox {
        self.nodes[node].outbox.get_or_init(|| {
            self.ask(Request::Open(node));
            self.new_outbox()
        })
    }

    pub fn has_session(&self, node: usize) -> bool {
        self.nodes[node].has_session.load(Relaxed)
    }

    /// The outbox of a new session. Two nodes that call each other at the same moment have two sessions, and only the
    /// first on each gets that node's packets.
    pub fn outbox_for_session(&self, node: usize) -> Arc<Outbox> {
        let peer = &self.nodes[node];
        let is_first = !peer.has_session.swap(true, Relaxed);
        if is_first { peer.outbox.get_or_init(|| self.new_outbox()).clone() } else { self.new_outbox() }
    }

    fn new_outbox(&self) -> Arc<Outbox> {
        Arc::new(Outbox::new(&self.budget))
    }

    pub fn ask(&self, request: Request) {
        // Nobody listens once the job is erased.
        let _ = self.requests.send(request);
    }

    pub fn report_blocked(&self, wanted: String) {
        // The owner is told of the first few only.
        let _ = self.blocked.try_send(wanted);
    }

    pub fn traffic(&self) -> Traffic {
        let mut total = Traffic::default();
        for outbox in self.nodes.iter().filter_map(|peer| peer.outbox.get()) {
            let traffic = outbox.traffic();
            total.private_network += traffic.private_network;
            total.slow_path += traffic.slow_path;
        }
        total
    }
}
