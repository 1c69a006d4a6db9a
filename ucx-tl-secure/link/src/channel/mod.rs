//! One connection whose handshake is complete.

mod bulk;
mod receive;
mod requests;
mod send;

pub(crate) use receive::Received;

use crate::buffer::Buffer;
use crate::context::ChannelContext;
use crate::{Cause, PeerId, Span, Stream};
use secmpi_wire::handshake::Session;
use secmpi_wire::record::{HEAD, Opener, Sealer};
use std::collections::VecDeque;
use std::ops::Range;

const CACHE_LINE: usize = 64;

pub(crate) struct Channel<S, T> {
    peer: PeerId,
    pub(crate) stream: S,
    sealer: Sealer,
    opener: Opener,
    /// The stream's [`Stream::segment`].
    segment: usize,
    /// The body of the records that carry puts and gets.
    record_size: usize,
    /// Bytes that arrived and are not yet a whole record.
    pub(crate) inbox: Buffer,
    /// Sealed bytes that the stream has not taken.
    outbox: Buffer,
    /// How many of them the stream would write by itself.
    deferred: usize,
    /// `Some` while the stream is full, with the bytes that have joined the outbox since it filled.
    blocked: Option<usize>,
    /// The stream takes no more. What is left to read tells whether that was a clean close.
    unwritable: bool,
    /// Found while sending, and reported by the next poll.
    fault: Option<Cause>,
    /// The put that is partly sealed. Later operations wait for it.
    put: Option<Put<T>>,
    /// What we owe the peer, and what it owes us, in order.
    answers: VecDeque<Answer>,
    awaited: VecDeque<Awaited<T>>,
    /// A range of the peer's memory that holds all that the awaited gets read.
    reading: Option<Range<u64>>,
    /// Whether a put has gone out since the last flush.
    unflushed: bool,
    /// Later operations wait until nothing is awaited.
    fenced: bool,
    /// The poll after which short operations last went out, and how many.
    burst: (u64, u32),
    /// An operation was refused as busy.
    wanted: bool,
    /// Whether the channel is in the list of active ones.
    listed: bool,
    /// Whether the network reports the stream when it is writable.
    pub(crate) watches_write: bool,
}

struct Put<T> {
    from: Span,
    to: u64,
    ticket: T,
}

enum Answer {
    Data(Span),
    Flushed,
}

struct Awaited<T> {
    /// What is still to come of a get; `None` for a flush.
    data: Option<Span>,
    /// `None` if nobody waits: a get's data is then verified and dropped.
    ticket: Option<T>,
}

/// The longest body up to `most` whose record just fills whole segments, and whole cache lines. A record that is a few
/// bytes longer costs one more trip through the network stack.
fn record_size(most: usize, segment: usize) -> usize {
    let filled = (HEAD + most) / segment * segment / CACHE_LINE * CACHE_LINE;
    if filled > HEAD { filled - HEAD } else { most }
}

impl<S: Stream, T> Channel<S, T> {
    /// `unsent` is the end of the handshake, and `wanted` says whether operations wait for the connection.
    pub(crate) fn new<M>(
        peer: PeerId,
        stream: S,
        unsent: &[u8],
        session: Session,
        wanted: bool,
        context: &mut ChannelContext<M, T>,
    ) -> Self {
        let Session { mut sealer, opener, .. } = session;
        sealer.ratchet_every(context.settings.ratchet_bytes);
        let segment = stream.segment();
        let mut outbox = Buffer::default();
        context.pool.lend(&mut outbox);
        outbox.bytes()[..unsent.len()].copy_from_slice(unsent);
        outbox.end = unsent.len();
        context.pool.reclaim(&mut outbox);
        context.active.push(peer);
        Self {
            peer,
            segment,
            record_size: record_size(context.settings.record_size, segment),
            stream,
            sealer,
            opener,
            inbox: Buffer::default(),
            outbox,
            deferred: 0,
            blocked: None,
            unwritable: false,
            fault: None,
            put: None,
            answers: VecDeque::new(),
            awaited: VecDeque::new(),
            reading: None,
            unflushed: false,
            fenced: false,
            burst: (0, 0),
            wanted,
            listed: true,
            watches_write: false,
        }
    }

    /// Has the next poll, or the rest of this one, look at the channel.
    #[inline]
    fn activate<M>(&mut self, context: &mut ChannelContext<M, T>) {
        if !std::mem::replace(&mut self.listed, true) {
            context.active.push(self.peer);
        }
    }

    /// Gives up the operations whose tickets `matches` picks, and never touches their memory again.
    pub(crate) fn cancel(&mut self, mut matches: impl FnMut(&T) -> bool) -> Vec<T> {
        let mut tickets: Vec<T> =
            self.awaited.iter_mut().filter_map(|awaited| awaited.ticket.take_if(|ticket| matches(ticket))).collect();
        tickets.extend(self.put.take_if(|put| matches(&put.ticket)).map(|put| put.ticket));
        tickets
    }
}
