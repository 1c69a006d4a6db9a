//! The job that `secmpi vm up` runs: ping-pong and an allreduce over the bare link, with every byte checked.

use crate::{Agent, MailboxNetwork, Output};
use secmpi_link::{Failure, Handler, Link, NoMemory, PeerId, Refusal, Settings};
use secmpi_wire::InterfaceId;
use secmpi_wire::handshake::Interface;
use std::collections::VecDeque;
use std::error::Error;
use std::sync::Arc;

/// Every ping is made of this, so that a look at the frames shows whether they are in clear.
pub const MARKER: &[u8] = b"secmpi self-test marker ";
const PORT: u8 = 1;
const PING_SIZES: [usize; 4] = [1, 100, 5000, 60_000];

/// One rank's links. Each message begins with its sender's rank.
struct Ranks {
    link: Link<MailboxNetwork, NoMemory, ()>,
    peers: Vec<PeerId>,
    inbox: Inbox,
}

struct Inbox {
    agent: Arc<Agent>,
    messages: Vec<VecDeque<Vec<u8>>>,
}

pub fn run(agent: Agent) -> ! {
    let agent = Arc::new(agent);
    let outcome = Ranks::connect(&agent).and_then(|mut ranks| {
        ranks.ping_pong()?;
        ranks.allreduce()?;
        agent.count(ranks.link.stats());
        Ok(ranks)
    });
    match outcome {
        Ok(ranks) => {
            if agent.rank() == 0 {
                let line = format!("ping-pong and allreduce are correct; VMs tested: {}\n", ranks.peers.len());
                agent.print(Output::Standard, line.as_bytes());
            }
            agent.exit(0)
        }
        Err(error) => agent.fail(format!("the self-test failed on rank {}: {error}", agent.rank())),
    }
}

impl Ranks {
    fn connect(agent: &Arc<Agent>) -> Result<Self, Box<dyn Error>> {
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

    /// Rank 0 pings each other rank, which answers with the bytes reversed.
    fn ping_pong(&mut self) -> Result<(), &'static str> {
        for size in PING_SIZES {
            let ping: Vec<u8> = MARKER.iter().copied().cycle().take(size).collect();
            let pong: Vec<u8> = ping.iter().copied().rev().collect();
            let correct = if self.inbox.agent.rank() == 0 {
                (1..self.peers.len()).all(|rank| {
                    self.send(rank, &ping);
                    self.receive(rank) == pong
                })
            } else {
                let correct = self.receive(0) == ping;
                self.send(0, &pong);
                correct
            };
            correct.then_some(()).ok_or("ping-pong gave wrong data")?;
        }
        Ok(())
    }

    /// Every rank sends its vector to every other, so that each pair has shaken hands.
    fn allreduce(&mut self) -> Result<(), &'static str> {
        let (own, size) = (self.inbox.agent.rank(), self.peers.len());
        let mut sums: Vec<f64> = (0..512).map(|index| (index * (own + 1)) as f64).collect();
        let bytes: Vec<u8> = sums.iter().flat_map(|term| term.to_le_bytes()).collect();
        let others = || (0..size).filter(|&rank| rank != own);
        others().for_each(|rank| self.send(rank, &bytes));
        for rank in others() {
            let terms = self.receive(rank);
            sums.iter_mut().zip(terms.as_chunks().0).for_each(|(sum, term)| *sum += f64::from_le_bytes(*term));
        }
        let correct = sums.iter().enumerate().all(|(index, &sum)| sum == (index * size * (size + 1) / 2) as f64);
        correct.then_some(()).ok_or("the allreduce gave wrong sums")
    }

    fn send(&mut self, rank: usize, data: &[u8]) {
        let sender = (self.inbox.agent.rank() as u16).to_le_bytes();
        while let Err(Refusal::Busy | Refusal::Down) = self.link.message(self.peers[rank], 0, &sender, data) {
            self.link.progress(&mut self.inbox);
        }
        // What the link has only queued goes out in a poll.
        self.link.progress(&mut self.inbox);
    }

    fn receive(&mut self, rank: usize) -> Vec<u8> {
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
        self.agent.fail(failure.to_string());
    }

    fn exhausted(&mut self, error: &std::io::Error) {
        self.agent.fail(error.to_string());
    }
}
