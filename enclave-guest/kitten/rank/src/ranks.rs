//! Messages between a job's ranks over the bare link, for programs that do without MPI.

use std::collections::VecDeque;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use secmpi_link::{Cause, Failure, Handler, Link, NoMemory, PeerId, Refusal, Settings};
use secmpi_proto::rank::Report;
use secmpi_wire::handshake::{Credentials, Interface};
use secmpi_wire::{InterfaceId, SigningKey};

use crate::Job;
use crate::network::Streams;

/// A peer hangs up when it finds a bad record. It gets this long to tell the true cause.
const GRACE: Duration = Duration::from_secs(3);

/// One rank's links. Each message begins with its sender's rank.
pub struct Ranks {
    link: Link<Streams, NoMemory, ()>,
    peers: Vec<PeerId>,
    inbox: Inbox,
}

struct Inbox {
    messages: Vec<VecDeque<Vec<u8>>>,
}

impl Ranks {
    /// Every rank must call this.
    pub fn connect() -> Result<Self, Box<dyn Error>> {
        let (job, grant) = (Job::get(), &Job::get().grant);
        let credentials = Credentials::new(SigningKey::from_seed(job.key.seed())?, grant.roster.clone(), grant.suite)?;
        let interface = |rank: usize, id| Interface { node: grant.roster.nodes[rank].key, id, rank: Some(rank as u32) };
        let (own, network) = (interface(job.rank(), InterfaceId::random()), Streams::listen(job)?);
        let all = job.exchange(&(own.id.0, u16::from(network.port)))?;
        let link = Link::new(network, NoMemory, Arc::new(credentials), own, Settings::default());
        link.count_sealed_bytes_in(job.sealed_bytes);
        let peer = |(rank, (id, port)): (usize, _)| {
            link.peer(interface(rank, InterfaceId(id)), vec![(grant.addresses[rank][0].ip, port).into()])
        };
        let peers = Vec::from_iter(all.into_iter().enumerate().map(peer));
        Ok(Self { link, inbox: Inbox { messages: vec![VecDeque::new(); peers.len()] }, peers })
    }

    /// Every rank must call this too: a rank's streams end with it.
    pub fn finish(self) -> std::io::Result<()> {
        Job::get().exchange(&()).map(drop)
    }

    pub fn send(&mut self, rank: usize, data: &[u8]) {
        let sender = (Job::get().rank() as u16).to_le_bytes();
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
        fail(failure.to_string());
    }

    fn exhausted(&mut self, error: &std::io::Error) {
        fail(error.to_string());
    }
}

fn fail(message: String) {
    Job::get().report(&Report::Fault { message });
    std::process::exit(1)
}
