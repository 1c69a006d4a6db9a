//! A stream's unit of transfer.
//!
//! Only the header has a checksum, so that damage to it counts as a loss and cannot wedge the stream. Damaged data
//! is passed on: the layer above must notice it, and end the job.

use crate::frame::MAX_PAYLOAD;

const HEADER_SIZE: usize = 34;
pub(crate) const MAX_DATA: usize = MAX_PAYLOAD - HEADER_SIZE;

/// Where a VM's agent listens. Every other port is its rank's.
pub const AGENT_PORT: u8 = 0;

/// The port of the stream that a packet is part of.
pub fn port_of(payload: &[u8]) -> Option<u8> {
    payload.get(1).copied()
}

/// The sender opened the stream.
pub(crate) const FROM_OPENER: u8 = 1;
/// The sender has not heard from its peer yet.
pub(crate) const OPEN: u8 = 2;
/// The stream ends after this data. The end takes one position, so that it is acknowledged.
pub(crate) const END: u8 = 4;
/// Asks for an acknowledgement, even without data.
pub(crate) const PROBE: u8 = 8;
/// The sender does not know the stream.
pub(crate) const RESET: u8 = 16;
/// The sender has seen a gap after what it has received, and asks for all from there again.
pub(crate) const MISSING: u8 = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Segment<'a> {
    pub flags: u8,
    pub port: u8,
    /// The opener's number for the stream.
    pub number: u32,
    /// Where `data` starts in the stream.
    pub position: u64,
    /// How much of the other direction the sender has received, and up to where it has room.
    pub received: u64,
    pub limit: u64,
    pub data: &'a [u8],
}

impl<'a> Segment<'a> {
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(HEADER_SIZE + self.data.len());
        out.extend([self.flags, self.port]);
        out.extend(self.number.to_be_bytes());
        out.extend([self.position, self.received, self.limit].map(u64::to_be_bytes).as_flattened());
        out.extend(crc32fast::hash(&out).to_be_bytes());
        out.extend(self.data);
        out
    }

    pub fn decode(payload: &'a [u8]) -> Option<Self> {
        let (header, data) = payload.split_first_chunk::<HEADER_SIZE>()?;
        let (fields, checksum) = header.split_last_chunk()?;
        let (&[flags, port, a, b, c, d], positions) = fields.split_first_chunk()?;
        let [position, received, limit] =
            <[[u8; 8]; 3]>::try_from(positions.as_chunks().0).ok()?.map(u64::from_be_bytes);
        let segment = Self { flags, port, number: u32::from_be_bytes([a, b, c, d]), position, received, limit, data };
        (crc32fast::hash(fields) == u32::from_be_bytes(*checksum)).then_some(segment)
    }
}
