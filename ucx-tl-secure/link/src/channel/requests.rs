//! The operations that a channel's owner starts.

use super::{Awaited, Channel, Put};
use crate::buffer::CAPACITY;
use crate::context::ChannelContext;
use crate::settings::MAX_UNANSWERED;
use crate::{Memory, Refusal, Span, Started, Stream};
use secmpi_wire::record::{Body, HEAD, MAX_BODY, MAX_INLINE, MAX_INLINE_WITH_BODY, RecordKind};

/// Up to this length a record costs less than its system call.
const SHORT: usize = 5 << 10;

impl<S: Stream, T> Channel<S, T> {
    #[inline]
    pub(crate) fn message<M>(
        &mut self,
        context: &mut ChannelContext<M, T>,
        id: u8,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let length = header.len() + payload.len();
        if length <= MAX_INLINE || header.len() > MAX_INLINE_WITH_BODY {
            let gather = |out: &mut [u8]| {
                out[..header.len()].copy_from_slice(header);
                out[header.len()..length].copy_from_slice(payload);
                length
            };
            return self.packed(context, id, None, length, gather).map(drop);
        }
        self.admit(payload.len())?;
        self.send(context, RecordKind::Message, id, header, Body::From(payload))
    }

    /// A message, or with an `address` a put, of at most `room` bytes that `pack` writes where they are sealed.
    #[inline]
    pub(crate) fn packed<M>(
        &mut self,
        context: &mut ChannelContext<M, T>,
        id: u8,
        address: Option<u64>,
        room: usize,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<usize, Refusal> {
        if let Some(address) = address {
            self.wait_for_gets_of(address, room);
        }
        self.admit(room)?;
        context.pool.lend(&mut self.outbox);
        let at = self.outbox.end + HEAD;
        let out = &mut self.outbox.bytes()[at..at + room];
        let length = pack(out);
        let mut inline = [0; MAX_INLINE];
        let (kind, inline, body) = match address {
            Some(address) => {
                self.unflushed = true;
                (RecordKind::Put, &address.to_le_bytes()[..], length)
            }
            None if length <= MAX_INLINE => {
                inline[..length].copy_from_slice(&out[..length]);
                (RecordKind::Message, &inline[..length], 0)
            }
            None => (RecordKind::Message, &[][..], length),
        };
        self.send(context, kind, id, inline, Body::InPlace(body)).map(|()| length)
    }

    pub(crate) fn put<M: Memory>(
        &mut self,
        context: &mut ChannelContext<M, T>,
        from: Span,
        to: u64,
        ticket: impl FnOnce() -> T,
    ) -> Result<Started, Refusal> {
        self.wait_for_gets_of(to, from.len);
        self.may_ask()?;
        self.admit(from.len.min(self.record_size))?;
        self.put = Some(Put { from, to, ticket: ticket() });
        self.unflushed = true;
        self.stream_out(context);
        self.dispatch(context, from.len <= SHORT);
        Ok(Started::Pending)
    }

    pub(crate) fn get<M>(
        &mut self,
        context: &mut ChannelContext<M, T>,
        into: Span,
        from: u64,
        ticket: impl FnOnce() -> T,
    ) -> Result<Started, Refusal> {
        if into.len == 0 {
            return Ok(Started::Done);
        }
        let request = u128::from(from) | (into.len as u128) << 64;
        self.ask(context, RecordKind::Get, &request.to_le_bytes())?;
        let end = from.saturating_add(into.len as u64);
        self.reading = Some(self.reading.take().map_or(from..end, |hull| hull.start.min(from)..hull.end.max(end)));
        self.awaited.push_back(Awaited { data: Some(into), ticket: Some(ticket()) });
        Ok(Started::Pending)
    }

    /// Done once messages are with the stream, puts are in the peer's memory, and gets are in ours.
    pub(crate) fn flush<M>(
        &mut self,
        context: &mut ChannelContext<M, T>,
        ticket: Option<impl FnOnce() -> T>,
    ) -> Result<Started, Refusal> {
        let remote = self.unflushed || !self.awaited.is_empty();
        if !remote {
            self.write(context);
            // Messages need no answer, which a peer that computes would not give.
            return if self.outbox.is_empty() { Ok(Started::Done) } else { Err(self.busy()) };
        }
        if self.unflushed || ticket.is_some() {
            self.ask(context, RecordKind::Flush, &[])?;
            self.unflushed = false;
            self.awaited.push_back(Awaited { data: None, ticket: ticket.map(|ticket| ticket()) });
        }
        Ok(Started::Pending)
    }

    /// The stream keeps the order of everything but gets, whose data the peer reads only when it has room to send.
    pub(crate) fn fence(&mut self) {
        self.fenced = self.awaited.iter().any(|awaited| awaited.data.is_some());
    }

    /// Open MPI 4.1 replaces a value by a get and a put with no fence between, so a put never overtakes a get of its memory.
    fn wait_for_gets_of(&mut self, address: u64, len: usize) {
        let end = address.saturating_add(len as u64);
        self.fenced |= self.reading.as_ref().is_some_and(|reading| reading.start < end && address < reading.end);
    }

    /// Sends an empty put, whose segment tells the peer's TCP our window. An update that an outage has swallowed would
    /// leave it waiting for up to two minutes.
    pub(crate) fn nudge<M>(&mut self, context: &mut ChannelContext<M, T>) {
        if self.outbox.is_empty() && !self.unwritable {
            let _ = self.send(context, RecordKind::Put, 0, &[0; 8], Body::NONE);
        }
    }

    pub(crate) fn want<M>(&mut self, context: &mut ChannelContext<M, T>) {
        self.wanted = true;
        self.activate(context);
    }

    fn may_ask(&mut self) -> Result<(), Refusal> {
        if self.awaited.len() < MAX_UNANSWERED { Ok(()) } else { Err(self.busy()) }
    }

    fn ask<M>(&mut self, context: &mut ChannelContext<M, T>, kind: RecordKind, inline: &[u8]) -> Result<(), Refusal> {
        self.may_ask()?;
        self.admit(0)?;
        self.send(context, kind, 0, inline, Body::NONE)
    }

    /// Whether a record with at most this `body` may be sealed now.
    #[inline]
    fn admit(&mut self, body: usize) -> Result<(), Refusal> {
        assert!(body <= MAX_BODY);
        let full = self.outbox.end + HEAD + body > CAPACITY
            || self.blocked.is_some_and(|joined| joined > 0 && joined + body > MAX_BODY / 2);
        if full || self.put.is_some() || self.fenced || self.unwritable { Err(self.busy()) } else { Ok(()) }
    }

    fn busy(&mut self) -> Refusal {
        self.wanted = true;
        Refusal::Busy
    }

    #[inline]
    fn send<M>(
        &mut self,
        context: &mut ChannelContext<M, T>,
        kind: RecordKind,
        id: u8,
        inline: &[u8],
        body: Body<'_>,
    ) -> Result<(), Refusal> {
        let length = self.seal(context, kind, id, inline, body).ok_or(Refusal::Down)?;
        self.dispatch(context, length <= HEAD + SHORT);
        Ok(())
    }

    /// Writes what was just sealed, or leaves it to the end of the current poll or burst.
    #[inline]
    fn dispatch<M>(&mut self, context: &mut ChannelContext<M, T>, short: bool) {
        if !context.corked {
            let earlier = if self.burst.0 == context.polls { self.burst.1 } else { 0 };
            self.burst = (context.polls, if short { earlier.saturating_add(1) } else { 0 });
        }
        match self.blocked {
            None if context.corked => self.write_batch(context),
            None if self.burst.1 > context.settings.burst => self.defer(context),
            None => self.write(context),
            Some(_) => {}
        }
        if short && !context.corked && self.blocked.is_some() && !self.unwritable {
            self.defer_backlog(context);
        }
        context.pool.reclaim(&mut self.outbox);
        // A full stream that is being watched will announce itself.
        let announced = self.blocked.is_some() && self.watches_write;
        if !announced && (!self.outbox.is_empty() || self.put.is_some()) {
            self.activate(context);
        }
    }
}
