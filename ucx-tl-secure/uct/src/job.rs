//! This rank's place in its job, as its node's agent tells it.

use crate::agent::Agent;
use crate::complain::complain;
use secmpi_link::tcp::SocketOptions;
use secmpi_link::wire::handshake::Credentials;
use secmpi_link::wire::{JobId, PublicKey};
use secmpi_proto::rank::{self, Grant, Report};
use secmpi_proto::routes::{Address, private_address};
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

/// How long the agent gets to end this rank, after which the rank ends itself.
const END_TIME: Duration = Duration::from_secs(2);
const RANK_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"];

pub(crate) struct Job {
    pub(crate) credentials: Arc<Credentials>,
    pub(crate) rank: Option<u32>,
    pub(crate) ports: Option<(u16, u16)>,
    pub(crate) patience: Duration,
    pub(crate) has_private_network: bool,
    pub(crate) has_fabric: bool,
    node: usize,
    addresses: Vec<Vec<Address>>,
    agent: Agent,
    /// How many peers are silent on each node.
    silent: Mutex<HashMap<usize, usize>>,
}

impl Job {
    /// The job, joined on first use, or why this process is in none.
    pub(crate) fn get() -> Result<&'static Self, &'static str> {
        static JOB: OnceLock<Result<Job, String>> = OnceLock::new();
        JOB.get_or_init(Self::join).as_ref().map_err(String::as_str)
    }

    fn join() -> Result<Self, String> {
        let rank = RANK_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse().ok());
        let (agent, grant, key) = Agent::greet(&Report::Hello { version: rank::VERSION, rank })?;
        let Grant { roster, node, suite, addresses, ports, patience, has_private_network, has_fabric } = grant;
        if roster.position(&key.public()) != Some(node) || addresses.len() != roster.nodes.len() {
            return Err("the agent's key, roster and addresses do not agree".into());
        }
        let credentials = Arc::new(Credentials::new(key, roster, suite).map_err(|error| error.to_string())?);
        Ok(Self {
            credentials,
            rank,
            ports,
            patience: Duration::from_secs(patience.into()),
            has_private_network,
            has_fabric,
            node,
            addresses,
            agent,
            silent: Mutex::default(),
        })
    }

    /// A socket on the host's network, which a rank in its sandbox cannot make, unless only the private one has the address.
    pub(crate) fn blank_socket(address: SocketAddr) -> io::Result<OwnedFd> {
        let (job, ip) = (Self::get().map_err(io::Error::other)?, address.ip());
        if (0..job.addresses.len()).any(|node| ip == private_address(node))
            && job.addresses.iter().flatten().all(|outside| outside.ip != ip)
        {
            return (SocketOptions::default().source)(address);
        }
        job.agent.blank_socket(if address.is_ipv4() { 4 } else { 6 })
    }

    pub(crate) fn id(&self) -> JobId {
        self.credentials.roster().job
    }

    pub(crate) fn node_key(&self) -> PublicKey {
        self.credentials.roster().nodes[self.node].key
    }

    pub(crate) fn own_addresses(&self) -> &[Address] {
        &self.addresses[self.node]
    }

    /// `None` for a node that is not in the roster.
    pub(crate) fn addresses_of(&self, node: &PublicKey) -> Option<&[Address]> {
        self.credentials.node_of(node).map(|index| self.addresses[index].as_slice())
    }

    /// The bytes that all of this rank's interfaces have encrypted. The agent reads it, even after the rank is killed.
    pub(crate) fn sealed_bytes(&self) -> &AtomicU64 {
        self.agent.sealed_bytes()
    }

    /// Tells the agent when the first peer on `node` falls silent, and when the last is heard again.
    pub(crate) fn note_silence(&self, node: &PublicKey, is_silent: bool) {
        let Some(node) = self.credentials.node_of(node) else { return };
        let mut silent = self.silent.lock().unwrap_or_else(PoisonError::into_inner);
        let count = silent.entry(node).or_default();
        *count = if is_silent { *count + 1 } else { *count - 1 };
        if *count == usize::from(is_silent) {
            self.agent.report(&Report::Silence { node, is_silent });
        }
    }

    /// Has the agent end the job with `message`. The program never runs on.
    pub(crate) fn end(&self, message: String) -> ! {
        if self.agent.report(&Report::Fault { message: message.clone() }) {
            std::thread::sleep(END_TIME);
        }
        complain(message);
        // SAFETY: ending the process is always sound. Exit handlers would call MPI again.
        unsafe { libc::_exit(libc::EXIT_FAILURE) }
    }
}
