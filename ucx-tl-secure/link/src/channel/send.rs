//! Sealing records and handing them to the stream.

use super::{CACHE_LINE, Channel};
use crate::buffer::CAPACITY;
use crate::context::{ChannelContext, Event};
use crate::settings::MAX_UNANSWERED;
use crate::setup::{is_hang_up, is_transient};
use crate::{Cause, Memory, Stream};
use secmpi_wire::record::{Body, HEAD, RecordError, RecordKind};
use std::sync::atomic::Ordering::Relaxed;

/// Sealed bytes that are worth a system call of their own.
const BATCH: usize = 32 << 10;
/// The most that is moved to the outbox's front to save a short segment.
const MAX_TAIL: usize = 4 << 10;

impl<S: Stream, T> Channel<S, T> {
    /// Appends a record to the outbox, which has room, and returns its length.
    #[inline]
    pub(super) fn seal<M>(
        &mut self,
        context: &mut ChannelContext<M, T>,
        kind: RecordKind,
        id: u8,
        inline: &[u8],
        body: Body<'_>,
    ) -> Option<usize> {
        context.pool.lend(&mut self.outbox);
        let at = self.outbox.end;
        let sealed = self.sealer.seal(kind, id, inline, body, &mut self.outbox.bytes()[at..]);
        self.account(context, sealed)
    }

    /// Counts what was just sealed at the end of the outbox as part of it.
    #[inline]
    pub(super) fn account<M>(
        &mut self,
        context: &mut ChannelContext<M, T>,
        sealed: Result<usize, RecordError>,
    ) -> Option<usize> {
        match sealed {
            Ok(length) => {
                self.outbox.end += length;
                self.blocked = self.blocked.map(|joined| joined + length);
                context.stats.sealed += length as u64;
                if let Some(counter) = context.sealed_counter {
                    counter.fetch_add(length as u64, Relaxed);
                }
            }
            Err(error) => {
                (self.fault, self.unwritable) = (Some(error.into()), true);
                self.activate(context);
            }
        }
        sealed.ok()
    }

    /// Writes if that is worth a system call although more records may follow in this poll. A short tail beyond the
    /// last whole segment waits for them, so the caller must see to a [`Self::write`] before the poll ends.
    pub(super) fn write_batch<M>(&mut self, context: &mut ChannelContext<M, T>) {
        if self.outbox.len() >= BATCH {
            self.recall();
            let tail = self.outbox.len() % self.segment;
            self.write_but(context, if tail <= MAX_TAIL { tail } else { 0 });
        }
    }

    /// Lets a burst's records share a system call. The owner may compute next, so the stream must not wait for a poll.
    pub(super) fn defer<M>(&mut self, context: &mut ChannelContext<M, T>) {
        if self.outbox.is_empty() || self.outbox.len() >= BATCH {
            return self.write(context);
        }
        if !self.hand_over() {
            self.burst.1 = 0;
            self.write(context);
        }
    }

    /// Leaves a small backlog to a stream that is full. A new socket is so for a moment, until its buffer has grown.
    pub(super) fn defer_backlog<M>(&mut self, context: &mut ChannelContext<M, T>) {
        if self.outbox.len() <= 2 * BATCH && !self.hand_over() {
            self.write(context);
            self.hand_over();
        }
    }

    fn hand_over(&mut self) -> bool {
        let fresh = self.outbox.start + self.deferred..self.outbox.end;
        let is_taken = fresh.is_empty() || self.stream.defer(&self.outbox.bytes()[fresh]);
        if is_taken {
            self.deferred = self.outbox.len();
        }
        is_taken
    }

    /// Gives the stream as much of the outbox as it takes.
    #[inline]
    pub(super) fn write<M>(&mut self, context: &mut ChannelContext<M, T>) {
        self.recall();
        self.write_but(context, 0);
    }

    #[inline]
    fn recall(&mut self) {
        if std::mem::take(&mut self.deferred) > 0 {
            self.outbox.start += self.stream.recall();
        }
    }

    #[inline]
    fn write_but<M>(&mut self, context: &mut ChannelContext<M, T>, tail: usize) {
        if self.outbox.len() > tail && !self.unwritable {
            let waiting = self.outbox.start..self.outbox.end - tail;
            match self.stream.write(&self.outbox.bytes()[waiting]) {
                Ok(count) => self.outbox.start += count,
                Err(error) if is_transient(&error) => {}
                // The next read gives what the peer still sent, and then the end.
                Err(error) if is_hang_up(&error) => self.unwritable = true,
                // The write has taken the stream's error, so a read would see a mere truncation.
                Err(_) => {
                    (self.fault, self.unwritable) = (Some(Cause::Silent), true);
                    self.activate(context);
                }
            }
        }
        self.blocked = if self.outbox.len() == tail { None } else { self.blocked.or(Some(0)) };
        if tail > 0 && self.blocked.is_none() {
            self.outbox.move_to(self.outbox.start % CACHE_LINE);
        }
        context.pool.reclaim(&mut self.outbox);
    }

    /// Does all the sending that a poll can do. Returns whether to wait for the stream to become writable.
    pub(crate) fn pump<M: Memory>(&mut self, context: &mut ChannelContext<M, T>) -> Result<bool, Cause> {
        self.listed = false;
        if self.blocked.is_some() {
            self.write(context);
        }
        self.stream_out(context);
        if self.blocked.is_none() {
            self.write(context);
        }
        let has_room = self.blocked.is_none_or(|joined| joined == 0) && !self.unwritable;
        if self.wanted && has_room && self.put.is_none() && !self.fenced && self.awaited.len() < MAX_UNANSWERED {
            self.wanted = false;
            context.events.push_back(Event::Writable(self.peer));
        }
        self.fault.take().map_or(Ok(self.blocked.is_some() && !self.unwritable), Err)
    }

    /// Has the poll call [`Self::pump`], if there is anything that it could do.
    #[inline]
    pub(crate) fn wake<M>(&mut self, context: &mut ChannelContext<M, T>) {
        if self.blocked.is_some() || self.watches_write || self.wanted || !self.answers.is_empty() {
            self.activate(context);
        }
    }

    /// One step of closing, which abandons unfinished puts and answers. `said` remembers whether Close is sealed.
    /// Returns whether the stream can be dropped without loss.
    pub(crate) fn close<M>(&mut self, context: &mut ChannelContext<M, T>, said: &mut bool) -> bool {
        if !*said && self.outbox.end + HEAD <= CAPACITY {
            *said = self.seal(context, RecordKind::Close, 0, &[], Body::NONE).is_some();
        }
        if self.unwritable {
            return true;
        }
        self.write(context);
        // Dropping a socket with unread bytes resets it, and the peer's sends must not wait for us either.
        let ended = self.stream.read(&mut [0; 16 << 10]).map_or_else(|error| !is_transient(&error), |count| count == 0);
        ended || *said && self.outbox.is_empty() && self.stream.is_drained()
    }
}
