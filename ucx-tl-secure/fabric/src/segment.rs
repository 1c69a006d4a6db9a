//! The header with which each segment begins. Only ranks read it.

use crate::layout::MAX_SEGMENT;

pub(crate) const HEADER: usize = 16;
pub(crate) const MAX_PAYLOAD: usize = MAX_SEGMENT - HEADER;

#[derive(Clone, Copy)]
pub(crate) struct Header {
    /// The number that the caller has given the stream.
    pub stream: u32,
    pub is_from_caller: bool,
    /// This is the caller's first segment.
    pub opens: bool,
    /// The sender has dropped the stream.
    pub closes: bool,
    /// How many bytes the receiver of this segment may send, counted from the stream's beginning.
    pub limit: u64,
}

impl Header {
    #[inline]
    pub fn encode(self) -> [u8; HEADER] {
        let mut bytes = [0; HEADER];
        bytes[0..4].copy_from_slice(&self.stream.to_le_bytes());
        bytes[4] = self.is_from_caller.into();
        bytes[5] = self.opens.into();
        bytes[6] = self.closes.into();
        bytes[8..16].copy_from_slice(&self.limit.to_le_bytes());
        bytes
    }

    #[inline]
    pub fn decode(bytes: [u8; HEADER]) -> Self {
        let [s0, s1, s2, s3, is_from_caller, opens, closes, _, limit @ ..] = bytes;
        Self {
            stream: u32::from_le_bytes([s0, s1, s2, s3]),
            is_from_caller: is_from_caller != 0,
            opens: opens != 0,
            closes: closes != 0,
            limit: u64::from_le_bytes(limit),
        }
    }
}
