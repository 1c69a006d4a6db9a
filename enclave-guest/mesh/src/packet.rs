//! What the router needs to know of one packet.
//!
//! A packet begins with its virtio header, which says what checksum and segmentation it still lacks. That header
//! travels with it, so that neither is ever done.

use etherparse::{IpNumber, Ipv4HeaderSlice, TcpHeaderSlice};

use crate::addresses::Addresses;
use crate::refusal::refuse;

const OFFLOAD_HEADER: usize = 10;
/// The longest IP packet, behind its virtio header.
pub(crate) const MAX_PACKET: usize = OFFLOAD_HEADER + u16::MAX as usize;
/// The type of service with which MPI's launchers mark their own packets: network control.
pub const LAUNCHER_TOS: u8 = 0xc0;

/// What becomes of a packet that the job sends.
#[derive(Debug)]
pub enum Route {
    Node(usize),
    /// It is for no node. The job gets the packet `answer`, and `wanted` is the `HOST:PORT` that it tried to reach.
    Refused {
        answer: Vec<u8>,
        wanted: Option<String>,
    },
    Dropped,
}

pub fn route(packet: &[u8], addresses: &Addresses) -> Route {
    let Some((header, _)) = parse(packet) else { return Route::Dropped };
    if let Some(node) = addresses.node_at(header.destination_addr()) {
        return Route::Node(node);
    }
    let Some(refusal) = refuse(&packet[OFFLOAD_HEADER..]) else { return Route::Dropped };
    let answer = [&[0; OFFLOAD_HEADER][..], &refusal.answer].concat();
    Route::Refused { answer, wanted: refusal.wanted }
}

/// The node whose address the packet gives as its sender's.
pub(crate) fn source(packet: &[u8], addresses: &Addresses) -> Option<usize> {
    let (header, _) = parse(packet)?;
    addresses.node_at(header.source_addr())
}

/// Both ports of a TCP or UDP packet as one number, which tells the packets of one socket from another's.
pub(crate) fn ports(packet: &[u8]) -> u32 {
    let Some((header, payload)) = parse(packet) else { return 0 };
    let has_ports = matches!(header.protocol(), IpNumber::TCP | IpNumber::UDP) && !header.is_fragmenting_payload();
    match payload.first_chunk() {
        Some(ports) if has_ports => u32::from_be_bytes(*ports),
        _ => 0,
    }
}

/// The length of the IP packet.
pub(crate) fn length(packet: &[u8]) -> usize {
    packet.len().saturating_sub(OFFLOAD_HEADER)
}

/// How much of a packet is data of the program's own.
pub(crate) fn program_data(packet: &[u8]) -> usize {
    let Some((header, payload)) = parse(packet) else { return 0 };
    let is_the_launchers = header.dcp().value() == LAUNCHER_TOS >> 2;
    match header.protocol() {
        _ if is_the_launchers => 0,
        IpNumber::TCP => TcpHeaderSlice::from_slice(payload).map_or(0, |tcp| payload.len() - tcp.slice().len()),
        _ => payload.len(),
    }
}

/// The IP header, and what follows it.
fn parse(packet: &[u8]) -> Option<(Ipv4HeaderSlice<'_>, &[u8])> {
    let ip_packet = packet.get(OFFLOAD_HEADER..)?;
    let header = Ipv4HeaderSlice::from_slice(ip_packet).ok()?;
    let payload = &ip_packet[header.slice().len()..];
    Some((header, payload))
}
