//! OpenVPN and WireGuard tunnels between the two nodes. Private keys never leave the node that made them.

use anyhow::Result;

use crate::nodes::Nodes;
use crate::shell::{self, Session};

/// They differ since local nodes share the directory of wireguard-go's control sockets.
pub(super) const DEVICES: [&str; 2] = ["secmpi-vpn0", "secmpi-vpn1"];
pub(crate) const ADDRESSES: [&str; 2] = ["198.19.0.1", "198.19.0.2"];
const UDP_PORT: &str = "7419";
const SCRIPT: &str = include_str!("tunnel.sh");

#[derive(Clone, Copy)]
pub(crate) enum Vpn {
    OpenVpn { cipher: &'static str, options: &'static str },
    WireGuard,
}

pub(crate) struct Tunnel {
    /// The implementation, its version and its settings.
    pub description: String,
    _ends: Vec<Session>,
}

impl Tunnel {
    pub(super) fn open(vpn: Vpn, nodes: &Nodes) -> Result<Self> {
        let (kind, cipher, options) = match vpn {
            Vpn::OpenVpn { cipher, options } => ("openvpn", cipher, options),
            Vpn::WireGuard => ("wireguard", "", ""),
        };
        let script = |step: &str, node: usize, more: &[&str]| {
            let action = format!("{kind}_{step}");
            shell::with_args(SCRIPT, &[&[&action, &nodes.scratch, DEVICES[node]], more].concat())
        };
        let keys = [nodes.run(0, &script("key", 0, &[]))?, nodes.run(1, &script("key", 1, &[]))?];

        // Each end is ready twice: when it listens, and when it carries traffic.
        let mut ends = Vec::new();
        for (node, role) in ["server", "client"].into_iter().enumerate() {
            let (peer, remote) = (1 - node, &nodes.addresses[1 - node]);
            let args = [ADDRESSES[node], ADDRESSES[peer], remote, UDP_PORT, keys[peer].trim(), role, cipher, options];
            let mut end = Session::spawn(nodes.command(node, &script("up", node, &args)))?;
            end.ready()?;
            ends.push(end);
        }
        ends[1].ready()?;
        let description = ends[0].ready()?;
        for (node, name) in (0..2).filter_map(|node| Some((node, nodes.congestion.as_deref()?))) {
            let route = ["ip", "route", "replace", ADDRESSES[1 - node], "dev", DEVICES[node], "congctl", name];
            nodes.run(node, &shell::join(route))?;
        }
        Ok(Self { description, _ends: ends })
    }
}
