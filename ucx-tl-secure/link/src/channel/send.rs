//! Sealing records and handing them to the stream.

use super::{Answer, Channel};
use crate::buffer::{Buffer, CAPACITY, Pool};
use crate::settings::{MAX_UNANSWERED, TURN};
use crate::setup::is_transient;
use crate::state::{Event, Shared};
use crate::{Cause, Memory, Stats, Stream};
use secmpi_wire::record::{Body, HEAD, Kind, RecordError, Sealer};

/// Sealed bytes that are worth a system call of their own.
const BATCH: usize = 32 << 10;

impl<S: Stream, T> Channel<S, T> {
    /// Appends a record to the outbox, which has room, and returns its length.
    #[inline]
    pub(super) fn seal<M>(
        &mut self,
        shared: &mut Shared<M, T>,
        kind: Kind,
        id: u8,
        inline: &[u8],
        body: Body<'_>,
    ) -> Option<usize> {
        let sealed =
            append(&mut self.outbox, &mut self.sealer, &mut shared.pool, &mut shared.stats, (kind, id), inline, body);
        self.account(shared, sealed)
    }

    #[inline]
    fn account<M>(&mut self, shared: &mut Shared<M, T>, sealed: Result<usize, RecordError>) -> Option<usize> {
        match (sealed, &mut self.blocked) {
            (Ok(length), Some(joined)) => *joined += length,
            (Ok(_), None) => {}
            (Err(error), _) => {
                (self.fault, self.unwritable) = (Some(error.into()), true);
                self.activate(shared);
            }
        }
        sealed.ok()
    }

    pub(super) fn has_batch(&self) -> bool {
        self.outbox.len() >= BATCH
    }

    /// Gives the stream as much of the outbox as it takes.
    #[inline]
    pub(super) fn write<M>(&mut self, shared: &mut Shared<M, T>) {
        if !self.outbox.is_empty() && !self.unwritable {
            let waiting = self.outbox.start..self.outbox.end;
            match self.stream.write(&self.outbox.bytes()[waiting]) {
                Ok(count) => self.outbox.start += count,
                Err(error) if is_transient(&error) => {}
                Err(_) => self.unwritable = true,
            }
        }
        self.blocked = if self.outbox.is_empty() { None } else { self.blocked.or(Some(0)) };
        shared.pool.reclaim(&mut self.outbox);
    }

    /// Seals the put and then the answers, a record at a time, each written while it is still in the cache.
    pub(super) fn stream_out<M: Memory>(&mut self, shared: &mut Shared<M, T>) {
        let mut budget = TURN;
        while self.blocked.is_none() && !self.unwritable && (self.put.is_some() || !self.answers.is_empty()) {
            if budget == 0 {
                return self.activate(shared);
            }
            let sealed = if self.put.is_some() { self.seal_put(shared) } else { self.seal_answer(shared) };
            budget = budget.saturating_sub(self.account(shared, sealed).unwrap_or(0));
            if self.has_batch() {
                self.write(shared);
            }
        }
    }

    fn seal_put<M: Memory>(&mut self, shared: &mut Shared<M, T>) -> Result<usize, RecordError> {
        let put = self.put.as_mut().expect("the caller checked");
        let (part, address) = (put.from.take(shared.settings.record_size), put.to.to_le_bytes());
        put.to = put.to.wrapping_add(part.len as u64);
        let data = if part.len == 0 { &[] } else { shared.memory.source(part).ok_or(RecordError::Malformed)? };
        let length = append(
            &mut self.outbox,
            &mut self.sealer,
            &mut shared.pool,
            &mut shared.stats,
            (Kind::Put, 0),
            &address,
            Body::From(data),
        )?;
        let ticket = self.put.take_if(|put| put.from.len == 0).and_then(|put| put.ticket);
        shared.events.extend(ticket.map(|ticket| Event::Completed(ticket, true)));
        Ok(length)
    }

    fn seal_answer<M: Memory>(&mut self, shared: &mut Shared<M, T>) -> Result<usize, RecordError> {
        let (kind, body, finished) = match self.answers.front_mut().expect("the caller checked") {
            Answer::Flushed => (Kind::Flushed, Body::NONE, true),
            Answer::Data(span) => {
                let data =
                    shared.memory.source(span.take(shared.settings.record_size)).ok_or(RecordError::Malformed)?;
                (Kind::GetData, Body::From(data), span.len == 0)
            }
        };
        if finished {
            self.answers.pop_front();
        }
        append(&mut self.outbox, &mut self.sealer, &mut shared.pool, &mut shared.stats, (kind, 0), &[], body)
    }

    /// Does all the sending that a poll can do. Returns whether to wait for the stream to become writable.
    pub(crate) fn pump<M: Memory>(&mut self, shared: &mut Shared<M, T>) -> Result<bool, Cause> {
        self.listed = false;
        if self.blocked.is_some() {
            self.write(shared);
        }
        self.stream_out(shared);
        if self.blocked.is_none() {
            self.write(shared);
        }
        let has_room = self.blocked.is_none_or(|joined| joined == 0) && !self.unwritable;
        if self.wanted && has_room && self.put.is_none() && !self.fenced && self.awaited.len() < MAX_UNANSWERED {
            self.wanted = false;
            shared.events.push_back(Event::Writable(self.peer));
        }
        self.fault.take().map_or(Ok(self.blocked.is_some() && !self.unwritable), Err)
    }

    /// Has the poll call [`Self::pump`], if there is anything that it could do.
    #[inline]
    pub(crate) fn wake<M>(&mut self, shared: &mut Shared<M, T>) {
        if self.blocked.is_some() || self.wanted || !self.answers.is_empty() {
            self.activate(shared);
        }
    }

    /// One step of closing, which abandons unfinished puts and answers. `said` remembers whether Close is sealed.
    /// Returns whether the stream can be dropped without loss.
    pub(crate) fn close<M>(&mut self, shared: &mut Shared<M, T>, said: &mut bool) -> bool {
        if !*said && self.outbox.end + HEAD <= CAPACITY {
            *said = self.seal(shared, Kind::Close, 0, &[], Body::NONE).is_some();
        }
        if self.unwritable {
            return true;
        }
        self.write(shared);
        // Dropping a socket with unread bytes resets it, and the peer's sends must not wait for us either.
        let ended = self.stream.read(&mut [0; 16 << 10]).map_or_else(|error| !is_transient(&error), |count| count == 0);
        ended || *said && self.outbox.is_empty() && self.stream.is_drained()
    }
}

#[inline]
fn append(
    outbox: &mut Buffer,
    sealer: &mut Sealer,
    pool: &mut Pool,
    stats: &mut Stats,
    (kind, id): (Kind, u8),
    inline: &[u8],
    body: Body<'_>,
) -> Result<usize, RecordError> {
    pool.lend(outbox);
    let at = outbox.end;
    let length = sealer.seal(kind, id, inline, body, &mut outbox.bytes()[at..])?;
    outbox.end += length;
    stats.sealed += length as u64;
    Ok(length)
}
