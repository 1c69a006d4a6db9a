//! Where a node may be reached. Addresses are hints only: the handshake decides who is at the other end.

use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv4Addr};

/// The most addresses that count for one node.
pub const MAX_ADDRESSES: usize = 32;

/// One address of one network device that is up. Lists leave out loopback and IPv6 link-local addresses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub device: String,
    pub ip: IpAddr,
    /// The length of the subnet's prefix, in bits.
    pub prefix: u8,
}

impl Address {
    fn subnet_holds(&self, ip: IpAddr) -> bool {
        let common_bits = match (self.ip, ip) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        common_bits >= u32::from(self.prefix)
    }

    /// Whether the device is, by its name, a bridge for the host's own containers or guests.
    pub fn is_host_local(&self) -> bool {
        ["docker", "virbr", "podman", "cni", "lxcbr", "lxdbr", "br-"].iter().any(|name| self.device.starts_with(name))
    }
}

/// A node's address on its job's private network.
pub fn private_address(node: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + node as u32)
}

/// The inverse of [`private_address`].
pub fn node_of_private_address(ip: IpAddr) -> Option<u16> {
    let IpAddr::V4(ip) = ip else { return None };
    ip.to_bits().checked_sub(private_address(0).to_bits())?.try_into().ok()
}

/// The addresses of `peer` in the order in which a node with the addresses `own` should try them.
///
/// An address that both nodes have, such as docker0's, leads back to the caller. It comes last, and serves only where
/// two nodes share a machine. Loopback stands in for a peer that has no address at all.
pub fn candidates(own: &[Address], peer: &[Address]) -> Vec<IpAddr> {
    let mut ordered: Vec<&Address> = peer.iter().take(MAX_ADDRESSES).collect();
    ordered.sort_by_key(|theirs| {
        let also_ours = own.iter().any(|ours| ours.ip == theirs.ip);
        let same_subnet = own.iter().any(|ours| ours.subnet_holds(theirs.ip));
        let same_family = own.iter().any(|ours| ours.ip.is_ipv4() == theirs.ip.is_ipv4() && !ours.is_host_local());
        (also_ours, theirs.is_host_local(), !same_subnet, !same_family, theirs.ip.is_ipv6())
    });
    match ordered.as_slice() {
        [] => vec![IpAddr::from([127, 0, 0, 1])],
        ordered => ordered.iter().map(|address| address.ip).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(list: &[(&str, &str, u8)]) -> Vec<Address> {
        list.iter()
            .map(|&(device, ip, prefix)| Address { device: device.into(), ip: ip.parse().unwrap(), prefix })
            .collect()
    }

    #[test]
    fn a_shared_subnet_comes_first_and_a_shared_address_last() {
        let own = addresses(&[("docker0", "172.17.0.1", 16), ("eth1", "10.1.0.1", 24)]);
        let peer = addresses(&[
            ("docker0", "172.17.0.1", 16),
            ("eth0", "fd00::2", 64),
            ("eth0", "192.0.2.2", 24),
            ("eth1", "10.1.0.2", 24),
        ]);
        let order: Vec<String> = candidates(&own, &peer).iter().map(IpAddr::to_string).collect();
        assert_eq!(order, ["10.1.0.2", "192.0.2.2", "fd00::2", "172.17.0.1"]);
    }
}
