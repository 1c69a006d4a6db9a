//! The answer to a packet that is for no node of the job, so that its sender fails at once instead of waiting.

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{Icmpv4Type, NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use simple_dns::{Packet, PacketFlag, RCODE};

use crate::addresses::RESOLVER;

const DNS_PORT: u16 = 53;
const HOPS: u8 = 64;
/// An ICMP error quotes the longest IP header and eight bytes more.
const QUOTED: usize = 68;

pub(crate) struct Refusal {
    pub answer: Vec<u8>,
    /// What the job tried to reach, as `HOST:PORT`.
    pub wanted: Option<String>,
}

/// `None` for a packet that deserves no answer.
pub(crate) fn refuse(packet: &[u8]) -> Option<Refusal> {
    let parsed = SlicedPacket::from_ip(packet).ok()?;
    let NetSlice::Ipv4(ip) = parsed.net? else { return None };
    let (from, to) = (ip.header().source_addr(), ip.header().destination_addr());
    if to.is_multicast() || to.is_broadcast() {
        return None;
    }
    let (back, mut answer) = (PacketBuilder::ipv4(to.octets(), from.octets(), HOPS), Vec::new());
    let wanted = match parsed.transport? {
        TransportSlice::Udp(udp) if to == RESOLVER && udp.destination_port() == DNS_PORT => {
            let (denial, name) = deny_name(udp.payload())?;
            back.udp(DNS_PORT, udp.source_port()).write(&mut answer, &denial).ok()?;
            return Some(Refusal { answer, wanted: name.map(|name| format!("{name}:PORT")) });
        }
        TransportSlice::Tcp(tcp) => Some(format!("{to}:{}", tcp.destination_port())),
        TransportSlice::Udp(udp) => Some(format!("{to}:{} (UDP)", udp.destination_port())),
        TransportSlice::Icmpv4(icmp) if matches!(icmp.icmp_type(), Icmpv4Type::EchoRequest(_)) => None,
        _ => return None,
    };
    let prohibited = Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::FilterProhibited);
    back.icmpv4(prohibited).write(&mut answer, &packet[..packet.len().min(QUOTED)]).ok()?;
    Some(Refusal { answer, wanted })
}

/// Says that there is no such name. Also returns the name, unless the question was for an address's.
fn deny_name(query: &[u8]) -> Option<(Vec<u8>, Option<String>)> {
    let query = Packet::parse(query).ok()?;
    let name = query.questions.first()?.qname.to_string();
    let mut denial = Packet::new_reply(query.id());
    denial.questions = query.questions;
    denial.set_flags(PacketFlag::RECURSION_AVAILABLE);
    *denial.rcode_mut() = RCODE::NameError;
    Some((denial.build_bytes_vec().ok()?, Some(name).filter(|name| !name.ends_with(".arpa"))))
}
