//! The header of each datagram. Nothing in it is authenticated: a change can only make a rank's records fail.

use secmpi_fabric::layout::ENVELOPE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A rank's segment follows.
    Segment = 1,
    /// The port `from_port` is closed.
    Gone = 2,
    /// Asks for an acknowledgement.
    Probe = 3,
    /// `sequence` is the number of datagrams that have arrived without a gap.
    Acknowledgement = 4,
}

#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    /// The receiver's.
    pub token: u64,
    /// Counts the datagrams of the first two kinds from one node to another.
    pub sequence: u64,
    pub kind: Kind,
    pub from_node: u16,
    pub from_port: u16,
    pub to_port: u16,
}

impl Envelope {
    #[inline]
    pub fn encode(self) -> [u8; ENVELOPE] {
        let mut bytes = [0; ENVELOPE];
        bytes[0..8].copy_from_slice(&self.token.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.sequence.to_le_bytes());
        bytes[16..18].copy_from_slice(&(self.kind as u16).to_le_bytes());
        bytes[18..20].copy_from_slice(&self.from_node.to_le_bytes());
        bytes[20..22].copy_from_slice(&self.from_port.to_le_bytes());
        bytes[22..24].copy_from_slice(&self.to_port.to_le_bytes());
        bytes
    }

    #[inline]
    pub fn decode(bytes: [u8; ENVELOPE]) -> Option<Self> {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        let field = |at: usize| u16::from_le_bytes([bytes[at], bytes[at + 1]]);
        let kinds = [Kind::Segment, Kind::Gone, Kind::Probe, Kind::Acknowledgement];
        let kind = kinds.into_iter().find(|&kind| kind as u16 == field(16))?;
        Some(Self {
            token: word(0),
            sequence: word(1),
            kind,
            from_node: field(18),
            from_port: field(20),
            to_port: field(22),
        })
    }
}
