//! Addresses, and a packet's two forms: in a mailbox, and on Ethernet. Numbers are big-endian.

use std::net::IpAddr;

/// What a Hafnium mailbox holds.
pub const MAILBOX_SIZE: usize = 4096;
pub const MAX_PAYLOAD: usize = MAILBOX_SIZE - 4;
/// Two MAC addresses, the type, the two VMs and the payload's length come before the payload.
pub const MAX_ETHERNET: usize = 20 + MAX_PAYLOAD;

/// IEEE's first type for local experiments.
pub const ETHER_TYPE: [u8; 2] = [0x88, 0xb5];
const MAC_PREFIX: [u8; 4] = [0x02, b's', b'm', 0];

/// A VM. Nodes count from 1, and the secondaries of a node from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub node: u16,
    pub vm: u16,
}

impl Address {
    /// The host, which passes the owner's connections on.
    pub const OWNER: Self = Self { node: 0, vm: 0 };

    /// What a job's plan calls the VM.
    pub fn to_ip(self) -> IpAddr {
        let [high, low] = self.node.to_be_bytes();
        [10, high, low, self.vm as u8].into()
    }

    pub fn from_ip(ip: IpAddr) -> Option<Self> {
        let IpAddr::V4(ip) = ip else { return None };
        let [10, high, low, vm] = ip.octets() else { return None };
        Some(Self::from_bytes([high, low, 0, vm]))
    }

    pub fn to_bytes(self) -> [u8; 4] {
        (u32::from(self.node) << 16 | u32::from(self.vm)).to_be_bytes()
    }

    pub fn from_bytes([a, b, c, d]: [u8; 4]) -> Self {
        Self { node: u16::from_be_bytes([a, b]), vm: u16::from_be_bytes([c, d]) }
    }
}

/// The MAC address of a node's network card.
pub fn mac(node: u16) -> [u8; 6] {
    let ([a, b, c, d], [e, f]) = (MAC_PREFIX, node.to_be_bytes());
    [a, b, c, d, e, f]
}

pub fn node_of(mac: &[u8]) -> Option<u16> {
    Some(u16::from_be_bytes(mac.strip_prefix(&MAC_PREFIX)?.try_into().ok()?))
}

/// A mailbox frame names only the far end, so a secondary need not know where it runs.
pub fn to_mailbox(peer: Address, payload: &[u8]) -> Vec<u8> {
    [&peer.to_bytes(), payload].concat()
}

pub fn from_mailbox(frame: &[u8]) -> Option<(Address, &[u8])> {
    frame.split_first_chunk().map(|(peer, payload)| (Address::from_bytes(*peer), payload))
}

/// An empty payload is a relay's notice that the VM `from` is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub from: Address,
    pub to: Address,
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    pub fn to_ethernet(self) -> Vec<u8> {
        let words = [self.to.vm, self.from.vm, self.payload.len() as u16].map(u16::to_be_bytes);
        [&mac(self.to.node)[..], &mac(self.from.node), &ETHER_TYPE, words.as_flattened(), self.payload].concat()
    }

    pub fn from_ethernet(frame: &'a [u8]) -> Option<Self> {
        let (header, rest) = frame.split_first_chunk::<20>().filter(|(header, _)| header[12..14] == ETHER_TYPE)?;
        let word = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
        Some(Self {
            to: Address { node: node_of(&header[..6])?, vm: word(14) },
            from: Address { node: node_of(&header[6..12])?, vm: word(16) },
            // Ethernet pads short frames.
            payload: rest.get(..word(18).into()).filter(|payload| payload.len() <= MAX_PAYLOAD)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_survives_padding_and_a_cut_or_foreign_frame_is_dropped() {
        let packet = Packet { from: Address { node: 258, vm: 3 }, to: Address::OWNER, payload: b"abc" };
        let mut frame = packet.to_ethernet();
        assert!((0..frame.len()).all(|length| Packet::from_ethernet(&frame[..length]).is_none()));
        frame.resize(60, 0);
        assert_eq!(Packet::from_ethernet(&frame), Some(packet));
        frame[12] = 0x08;
        assert_eq!(Packet::from_ethernet(&frame), None);
    }
}
