//! The part of a link's state that its channels read and change.

use crate::buffer::Pool;
use crate::{Failure, PeerId, Settings};
use secmpi_wire::handshake::Interface;
use std::collections::VecDeque;
use std::io;
use std::sync::atomic::AtomicU64;

/// What all channels of a link use together.
pub(crate) struct ChannelContext<M, T> {
    pub(crate) memory: M,
    pub(crate) settings: Settings,
    pub(crate) pool: Pool,
    pub(crate) helpers: Option<rayon_core::ThreadPool>,
    pub(crate) events: VecDeque<Event<T>>,
    /// Channels that have work which no readiness will announce.
    pub(crate) active: Vec<PeerId>,
    /// Counts polls, so that a channel can tell a burst.
    pub(crate) polls: u64,
    /// True during a poll: short records then wait for its end, and share a system call.
    pub(crate) corked: bool,
    pub(crate) stats: Stats,
    /// Where others can watch the sealed bytes grow. See [`crate::Link::count_sealed_bytes_in`].
    pub(crate) sealed_counter: Option<&'static AtomicU64>,
}

/// A call of the handler that is due.
pub(crate) enum Event<T> {
    Completed(T, bool),
    Writable(PeerId),
    Failed(PeerId, Failure),
    Silence(Interface, bool),
    Exhausted(io::Error),
}

/// What a link has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// The bytes of records that it has encrypted, and those that it has decrypted.
    pub sealed: u64,
    pub opened: u64,
    /// The TLS handshakes that it has begun, in either role, whether or not they led to a connection.
    pub handshakes: u64,
}
