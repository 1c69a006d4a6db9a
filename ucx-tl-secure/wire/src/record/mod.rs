//! The record layer, and all of its formats and limits.
//!
//! A record is a head of 64 bytes and an optional body. The head is sealed by itself, so a length or an address is
//! authenticated before it is used, and a short message needs no second pass of the cipher:
//!
//! ```text
//! 0 kind | 1 id | 2 inline length | 3 flags | 4 body length | 8 inline bytes ... | 32 (the body's tag) | 48 tag | 64
//! ```

mod open;
mod seal;
#[cfg(test)]
mod tests;

pub use open::{Head, Opener};
pub use seal::{Body, Reserved, Sealer};

use crate::crypto::TAG;
use std::ops::Range;

/// The length of a sealed head.
pub const HEAD: usize = 64;
/// The most inline bytes in a record without a body.
pub const MAX_INLINE: usize = 40;
/// The most inline bytes in a record with a body, whose tag takes the rest of the room.
pub const MAX_INLINE_WITH_BODY: usize = MAX_INLINE - TAG;
pub const MAX_BODY: usize = 256 << 10;
/// The most bytes of records under one key: far below the 2^36 at which AES-GCM's margin begins to matter.
pub const MAX_EPOCH: u64 = 1 << 32;

const PLAIN_HEAD: usize = HEAD - TAG;
const BODY_LENGTH: Range<usize> = 4..8;
const INLINE_AT: usize = 8;
/// The next record is the first of a new epoch.
const FLAG_RATCHET: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum RecordKind {
    /// An active message for handler `id`: the inline bytes, then the body.
    Message = 1,
    /// Write the body at the inline address.
    Put = 2,
    /// Send back memory; address and length are inline.
    Get = 3,
    /// The next part of the oldest unanswered get.
    GetData = 4,
    /// Answer when all before this is done.
    Flush = 5,
    Flushed = 6,
    /// The sender is done. Any other end of the stream is a truncation.
    Close = 7,
}

impl RecordKind {
    const ALL: [Self; 7] =
        [Self::Message, Self::Put, Self::Get, Self::GetData, Self::Flush, Self::Flushed, Self::Close];
}

/// Why a direction of a connection cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("a record was altered, replayed, reordered or dropped on the way")]
    BadTag,
    #[error("the peer sent a record that breaks the protocol")]
    Malformed,
    #[error("a connection cannot be used after fork")]
    Forked,
}

fn fits(inline: usize, body: usize) -> bool {
    body <= MAX_BODY && inline <= if body == 0 { MAX_INLINE } else { MAX_INLINE_WITH_BODY }
}
