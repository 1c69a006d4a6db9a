//! Messages between a job's ranks over the bare link, for programs that do without MPI.

use crate::{Agent, MailboxNetwork};
use secmpi_link::{Cause, Failure, Handler, Link, NoMemory, PeerId, Refusal, Settings, Stats};
use secmpi_wire::InterfaceId;
use secmpi_wire::handshake::Interface;
use std::collections::VecDeque;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

const PORT: u8 = 1;
/// A peer hangs up when it finds a bad record. It gets this long to tell the true cause.
const GRACE: Duration = Duration::from_secs(3);

/// One rank's links. Each message begins with its sender's rank.
pub struct Ranks {
    link: Link<MailboxNetwork, NoMemory, ()>,
    peers: Vec<PeerId>,
    inbox: Inbox,
}

struct Inbox {
    agent: Arc<Agent>,
    messages: Vec<VecDeque<Vec<u8>>>,
}

impl Ranks {
    /// Every rank must call this.
    pub fn connect(agent: &Arc<Agent>) -> Result<Self, Box<dyn Error>> {
        let credentials = agent.credentials()?;
        let interface =
            |rank: usize, id| Interface { node: agent.roster().nodes[rank].key, id, rank: Some(rank as u32) };
        let own = interface(agent.rank(), InterfaceId::random());
        let network = MailboxNetwork::new(agent.clone(), PORT);
        let link = Link::new(network, NoMemory, Arc::new(credentials), own, Settings::default());
        let mut peers = Vec::new();
        for (rank, id) in agent.exchange(own.id.0.to_vec()).into_iter().enumerate() {
            let interface = interface(rank, InterfaceId(id[..].try_into()?));
            peers.push(link.peer(interface, Vec::from_iter(agent.endpoint(rank, PORT))));
        }
        Ok(Self { link, inbox: Inbox { agent: agent.clone(), messages: vec![VecDeque::new(); peers.len()] }, peers })
    }

    pub(crate) fn stats(&self) -> Stats {
        self.link.stats()
    }

    pub fn send(&mut self, rank: usize, data: &[u8]) {
        let sender = (self.inbox.agent.rank() as u16).to_le_bytes();
        while let Err(Refusal::Busy | Refusal::Down) = self.link.message(self.peers[rank], 0, &sender, data) {
            self.link.progress(&mut self.inbox);
        }
        // What the link has only queued goes out in a poll.
        self.link.progress(&mut self.inbox);
    }

    pub fn receive(&mut self, rank: usize) -> Vec<u8> {
        loop {
            if let Some(message) = self.inbox.messages[rank].pop_front() {
                return message;
            }
            self.link.progress(&mut self.inbox);
        }
    }
}

impl Handler<()> for Inbox {
    fn message(&mut self, _: u8, data: &mut [u8]) {
        let (sender, body) = data.split_first_chunk().expect("`send` writes the rank");
        self.messages[usize::from(u16::from_le_bytes(*sender))].push_back(body.to_vec());
    }

    fn completed(&mut self, (): (), _: bool) {}

    fn writable(&mut self, _: PeerId) {}

    fn failed(&mut self, _: PeerId, failure: &Failure) {
        if failure.cause == Cause::Truncated {
            std::thread::sleep(GRACE);
        }
        self.agent.fail(failure.to_string());
    }

    fn exhausted(&mut self, error: &std::io::Error) {
        self.agent.fail(error.to_string());
    }
}
