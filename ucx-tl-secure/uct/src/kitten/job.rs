//! This rank's place in its job, as the agent in its own process tells it.

use super::network::address_of;
use secmpi_kitten::Agent;
use secmpi_link::wire::handshake::Credentials;
use secmpi_link::wire::{JobId, PublicKey};
use secmpi_link::{Settings, Stats};
use secmpi_proto::routes::Address;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) struct Job {
    pub(crate) credentials: Arc<Credentials>,
    pub(crate) rank: Option<u32>,
    pub(crate) ports: Option<(u16, u16)>,
    pub(crate) patience: Duration,
    pub(crate) has_private_network: bool,
    pub(super) agent: &'static Arc<Agent>,
    addresses: Vec<[Address; 1]>,
}

impl Job {
    pub(crate) fn get() -> Result<&'static Self, &'static str> {
        static JOB: OnceLock<Result<Job, String>> = OnceLock::new();
        let join = || {
            let agent = secmpi_kitten_libc::agent().ok_or("this VM has joined no job")?;
            let credentials = Arc::new(agent.credentials().map_err(|error| error.to_string())?);
            let address = |rank| [Address { device: "mailbox".into(), ip: address_of(rank), prefix: 8 }];
            let addresses = (0..agent.roster().nodes.len()).map(address).collect();
            Ok(Self {
                credentials,
                rank: Some(agent.rank() as u32),
                ports: None,
                patience: Settings::default().timeout,
                has_private_network: false,
                agent,
                addresses,
            })
        };
        JOB.get_or_init(join).as_ref().map_err(String::as_str)
    }

    pub(crate) fn id(&self) -> JobId {
        self.agent.roster().job
    }

    pub(crate) fn node_key(&self) -> PublicKey {
        self.agent.roster().nodes[self.agent.rank()].key
    }

    pub(crate) fn own_addresses(&self) -> &[Address] {
        &self.addresses[self.agent.rank()]
    }

    pub(crate) fn addresses_of(&self, node: &PublicKey) -> Option<&[Address]> {
        self.credentials.node_of(node).map(|index| &self.addresses[index][..])
    }

    /// Kitten has no sockets.
    pub(crate) fn blank_socket(_: SocketAddr) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// An Arm node's agent has no such report.
    pub(crate) fn note_silence(&self, _node: &PublicKey, _is_silent: bool) {}

    pub(crate) fn count(&self, stats: Stats) {
        self.agent.count(stats);
    }

    pub(crate) fn end(&self, message: String) -> ! {
        self.agent.fail(message)
    }
}
