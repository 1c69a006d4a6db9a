//! The two short messages that come before TLS, by which two interfaces that dial each other agree on one handshake.
//!
//! ```text
//! caller                                      answerer
//!   Call: own interface, the one meant  -->
//!                                       <--   Invitation
//!   the handshake                       -->
//! ```
//!
//! Neither is authenticated. They decide only when a handshake begins, and never who is at the other end.

use secmpi_wire::InterfaceId;

const MAGIC: &[u8; 8] = b"sectcp/1";
/// The answerer is ready for the caller's handshake.
pub const INVITATION: u8 = b'+';

/// What a caller claims.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub from: InterfaceId,
    pub to: InterfaceId,
}

impl Call {
    pub const LEN: usize = MAGIC.len() + 2 * size_of::<InterfaceId>();

    pub fn encode(&self) -> Vec<u8> {
        [&MAGIC[..], &self.from.0, &self.to.0].concat()
    }

    /// Whether a call can begin with these bytes.
    pub(crate) fn may_begin_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(byte, expected)| byte == expected)
    }

    /// `None` unless `bytes` are one whole call.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (from, to) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        Some(Self { from: InterfaceId(*from), to: InterfaceId(to.try_into().ok()?) })
    }
}
