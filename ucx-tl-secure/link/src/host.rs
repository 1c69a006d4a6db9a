//! What a link needs from its owner: streams, memory, and someone to tell.

use crate::{Failure, PeerId};
use secmpi_wire::handshake::Interface;
use std::fmt::Display;
use std::io::{self, Read, Write};
use std::time::Duration;

/// A reliable byte stream that never blocks: it returns `WouldBlock` instead, also while it is still connecting.
pub trait Stream: Read + Write {
    /// The bytes that pass through the network stack as one unit. Long records are cut to fill whole units.
    fn segment(&self) -> usize {
        1
    }

    /// Has `bytes` written by themselves within a millisecond, after those deferred before, unless they are recalled
    /// first. Returns whether it took them. Nothing may be written before the recall.
    fn defer(&mut self, _bytes: &[u8]) -> bool {
        false
    }

    /// Takes back all deferred bytes, and returns how many of them have been written.
    fn recall(&mut self) -> usize {
        0
    }

    /// Whether the other end has acknowledged all that was written, so that dropping the stream loses nothing.
    fn is_drained(&self) -> bool {
        true
    }

    /// Whether the latest attempt to reach the other machine is unanswered.
    fn is_unanswered(&self) -> bool {
        false
    }

    /// Whether the other machine has surely been out of reach for more than `time`.
    fn is_silent_for(&self, _time: Duration) -> bool {
        false
    }
}

/// Names a stream, or the listener, in reports of readiness.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub u64);

impl Token {
    pub const LISTENER: Self = Self(u64::MAX);
}

/// Makes streams and tells which of them have work. It is not trusted.
pub trait Network {
    type Stream: Stream;
    type Address: Display;

    fn dial(&mut self, address: &Self::Address) -> io::Result<Self::Stream>;

    /// The next stream that someone dialled, or `WouldBlock`.
    fn accept(&mut self) -> io::Result<Self::Stream>;

    /// From now on reports `stream` as `token` while it is readable or broken, and, if `write`, while it is writable.
    fn watch(&mut self, stream: &Self::Stream, token: Token, write: bool) -> io::Result<()>;

    /// Appends the tokens that may have work, without waiting. Too many do no harm.
    fn ready(&mut self, tokens: &mut Vec<Token>);

    /// A clock that never goes back.
    fn now(&self) -> Duration;

    /// Fails if there would be no room for one more stream.
    fn keep_spare(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A range of this process's memory or of a peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub address: u64,
    pub len: usize,
}

impl Span {
    /// Removes up to `most` bytes from the front, and returns them.
    pub(crate) fn take(&mut self, most: usize) -> Self {
        let front = Self { address: self.address, len: self.len.min(most) };
        *self = Self { address: self.address.wrapping_add(front.len as u64), len: self.len - front.len };
        front
    }
}

/// The memory that puts and gets name. A link passes only spans from its owner or from an authenticated record.
pub trait Memory {
    /// The bytes of a non-empty `span`, or `None` if it may not be read.
    fn source(&self, span: Span) -> Option<&[u8]>;

    /// The bytes of a non-empty `span`, or `None` if it may not be written.
    fn target(&mut self, span: Span) -> Option<&mut [u8]>;
}

/// For an owner that only sends messages: every put and get is refused.
pub struct NoMemory;

impl Memory for NoMemory {
    fn source(&self, _: Span) -> Option<&[u8]> {
        None
    }

    fn target(&mut self, _: Span) -> Option<&mut [u8]> {
        None
    }
}

/// Receives what [`crate::Link::progress`] finds. Each method may call the link again.
pub trait Handler<T> {
    /// An authenticated active message.
    fn message(&mut self, id: u8, data: &mut [u8]);

    /// The operation that was started with `ticket` has ended. This comes once for each [`crate::Started::Pending`].
    fn completed(&mut self, ticket: T, succeeded: bool);

    /// An operation that was refused as busy is worth another try.
    fn writable(&mut self, peer: PeerId);

    /// The peer is gone for good. This comes before the failed completions of its operations.
    fn failed(&mut self, peer: PeerId, failure: &Failure);

    /// The machine of `peer` has fallen silent, or is no longer waited for.
    fn silence(&mut self, _peer: &Interface, _is_silent: bool) {}

    /// This interface cannot take further connections.
    fn exhausted(&mut self, error: &io::Error);
}
