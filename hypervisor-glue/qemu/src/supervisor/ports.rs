//! The host's TCP ports that lead to its guests.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener};

use anyhow::{Context, Result, ensure};

use crate::spec::{Network, Spec};

/// Where an agent listens unless it is told otherwise.
pub(super) const AGENT_PORT: u16 = 7420;
/// A guest's init gives the first port of a block to the agent, and the others to ranks.
pub(super) const BLOCK: u16 = 257;
/// Linux's ephemeral ports begin here.
const END: u16 = 32768;

pub(super) struct Ports {
    /// One for each guest.
    pub(super) agents: Vec<SocketAddr>,
    /// A block is free while its guest is stopped or reset, so other supervisors go by these names.
    _claims: Vec<UnixListener>,
}

impl Ports {
    pub(super) fn choose(spec: &Spec) -> Result<Self> {
        let (ip, count) = (spec.listen, spec.nodes.len());
        let any = || TcpListener::bind((ip, 0));
        any().with_context(|| format!("cannot listen on {ip}: --listen takes an address of this host"))?;
        if matches!(spec.network, Network::Switch { .. }) {
            // All are held at once, so that they differ.
            let held = (0..count).map(|_| any()).collect::<io::Result<Vec<_>>>()?;
            let agents = held.iter().map(TcpListener::local_addr).collect::<io::Result<_>>()?;
            return Ok(Self { agents, _claims: Vec::new() });
        }
        Self::blocks(ip, count)
    }

    fn blocks(ip: Ipv4Addr, count: usize) -> Result<Self> {
        let claim = |first: u16| {
            let name = net::SocketAddr::from_abstract_name(format!("secmpi-qemu/{ip}:{first}")).ok()?;
            let claim = UnixListener::bind_addr(&name).ok()?;
            let is_free = (first..first + BLOCK).all(|port| TcpListener::bind((ip, port)).is_ok());
            is_free.then(|| (SocketAddr::from((ip, first)), claim))
        };
        let firsts = (AGENT_PORT..=END - BLOCK).step_by(BLOCK.into());
        let (agents, claims): (Vec<_>, _) = firsts.filter_map(claim).take(count).unzip();
        ensure!(
            agents.len() == count,
            "{ip} has free ports for only {} of the guests, each of which takes {BLOCK} ports between {AGENT_PORT} \
             and {END}: start fewer guests on this host",
            agents.len()
        );
        Ok(Self { agents, _claims: claims })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_guests_and_no_other_server_share_a_port() {
        let ip = Ipv4Addr::new(127, 77, 0, 1);
        let first = Ports::blocks(ip, 2).unwrap();
        let next = first.agents[1].port() + BLOCK;
        let _server = TcpListener::bind((ip, next + BLOCK - 1)).unwrap();
        assert!(Ports::blocks(ip, 1).unwrap().agents[0].port() > next);
        assert!(Ports::blocks(ip, 98).err().unwrap().to_string().contains("has free ports for"));
    }
}
