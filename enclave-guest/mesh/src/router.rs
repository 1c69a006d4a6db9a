//! The private network as the agent sees it. The packets themselves never pass through the agent's own thread.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use secmpi_proto::status::Traffic;
use secmpi_session::Pipe;
use secmpi_wire::{JobId, Suite};
use tokio::sync::Mutex;

use crate::addresses::Addresses;
use crate::connection::Session;
use crate::peers::{Inbox, Peers, Request};
use crate::worker::Worker;

/// What the router needs of its agent.
pub trait Events {
    /// Begins a session of packets with a node, and gives it to [`Router::serve`].
    fn open(&self, node: usize);
    /// The job tried to reach this `HOST:PORT`, which is outside it.
    fn blocked(&self, wanted: String);
}

#[derive(Clone)]
pub struct Router(Arc<Shared>);

struct Shared {
    job: JobId,
    suite: Suite,
    peers: Arc<Peers>,
    workers: Vec<Worker>,
    inbox: Mutex<Inbox>,
}

impl Router {
    /// `queues` are those of a TUN device with virtio headers, and do not block. Each gets a thread.
    pub fn new(queues: Vec<OwnedFd>, addresses: Addresses, job: JobId, suite: Suite) -> io::Result<Self> {
        assert!(!queues.is_empty(), "a device has a queue");
        let (peers, inbox) = Peers::new(addresses);
        let peers = Arc::new(peers);
        let workers = queues.into_iter().map(|queue| Worker::start(queue, peers.clone())).collect::<io::Result<_>>()?;
        Ok(Self(Arc::new(Shared { job, suite, peers, workers, inbox: Mutex::new(inbox) })))
    }

    pub fn traffic(&self) -> Traffic {
        self.0.peers.traffic()
    }

    /// Does what the workers ask of the agent, until the device fails.
    pub async fn run(&self, events: impl Events) -> io::Error {
        let inbox = &mut *self.0.inbox.lock().await;
        loop {
            tokio::select! {
                Some(wanted) = inbox.blocked.recv() => events.blocked(wanted),
                Some(request) = inbox.requests.recv() => match request {
                    // The node may have called meanwhile.
                    Request::Open(node) if self.0.peers.has_session(node) => {}
                    Request::Open(node) => events.open(node),
                    Request::Fail(error) => return error,
                },
            }
        }
    }

    /// Carries packets on a session with `node`, until that session ends.
    pub fn serve(&self, node: usize, pipe: Pipe) {
        let Shared { job, suite, peers, workers, .. } = &*self.0;
        let worker = &workers[node % workers.len()];
        let session = Session {
            job: *job,
            suite: *suite,
            addresses: peers.addresses.clone(),
            node,
            pipe,
            outbox: peers.outbox_for_session(node),
            device: worker.device.clone(),
        };
        worker.spawn(session.run());
    }
}
