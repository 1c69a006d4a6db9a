//! Reading records, and acting on each once it is authenticated.

use super::{Answer, Awaited, Channel};
use crate::buffer::Buffer;
use crate::context::{ChannelContext, Event};
use crate::settings::MAX_UNANSWERED;
use crate::setup::{is_hang_up, is_transient};
use crate::{Cause, Memory, Span, Stream};
use secmpi_wire::record::{HEAD, Head, RecordError, RecordKind};
use std::ops::Range;

/// How much to read when the next records are short or unknown.
const READ_AHEAD: usize = 64 << 10;
/// A body of this length is read up to its end and the next head, so that no part of the next one has to be moved.
const LONG: usize = 16 << 10;

pub(crate) struct Fill {
    pub(crate) count: usize,
    /// The read was not short, so more may be waiting.
    pub(crate) more: bool,
}

pub(crate) enum Received {
    /// An active message, at this range of the inbox.
    Message(u8, Range<usize>),
    Handled,
    /// No whole record is left.
    Nothing,
}

impl<S: Stream, T> Channel<S, T> {
    /// Reads once. The inbox is outside the channel meanwhile, since handlers borrow it while they call the link.
    #[inline]
    pub(crate) fn fill(&mut self, inbox: &mut Buffer) -> Result<Fill, Cause> {
        // A body keeps room before it, for the message's inline bytes. Either way it starts on a cache line.
        let (start, limit) = match self.opener.awaited().map(|head| head.body_len()) {
            Some(body) if body >= LONG => (HEAD, HEAD + body + HEAD),
            Some(_) => (HEAD, READ_AHEAD + 2 * HEAD),
            None => (0, READ_AHEAD + 2 * HEAD),
        };
        inbox.move_to(start);
        let at = inbox.end;
        match self.stream.read(&mut inbox.bytes()[at..limit]) {
            Ok(0) => Err(Cause::Truncated),
            Ok(count) => {
                inbox.end += count;
                Ok(Fill { count, more: inbox.end == limit })
            }
            Err(error) if is_transient(&error) => Ok(Fill { count: 0, more: false }),
            Err(error) if is_hang_up(&error) => Err(Cause::Truncated),
            Err(_) => Err(Cause::Silent),
        }
    }

    /// Opens and acts on the next record, if all of it is there.
    #[inline]
    pub(crate) fn next<M: Memory>(
        &mut self,
        context: &mut ChannelContext<M, T>,
        inbox: &mut Buffer,
    ) -> Result<Received, Cause> {
        let head = match self.opener.awaited() {
            Some(head) => head,
            None if inbox.len() < HEAD => return Ok(Received::Nothing),
            None => {
                inbox.start += HEAD;
                let end = inbox.start;
                self.opener.open_head(inbox.bytes()[..end].last_chunk().expect("a head is there"))?
            }
        };
        if inbox.len() < head.body_len() {
            return Ok(Received::Nothing);
        }
        let body = inbox.start..inbox.start + head.body_len();
        inbox.start = body.end;
        context.stats.opened += (HEAD + body.len()) as u64;
        if head.kind() != RecordKind::Message {
            return self.act(context, &head, &mut inbox.bytes()[body]).map(|()| Received::Handled);
        }
        self.open_in_place(&mut inbox.bytes()[body.clone()])?;
        let start = body.start - head.inline().len();
        inbox.bytes()[start..body.start].copy_from_slice(head.inline());
        Ok(Received::Message(head.id(), start..body.end))
    }

    #[inline]
    fn open_in_place(&mut self, body: &mut [u8]) -> Result<(), RecordError> {
        if body.is_empty() { Ok(()) } else { self.opener.open_body(None, body) }
    }

    fn act<M: Memory>(
        &mut self,
        context: &mut ChannelContext<M, T>,
        head: &Head,
        body: &mut [u8],
    ) -> Result<(), Cause> {
        let word = |index: usize| u64::from_le_bytes(head.inline().as_chunks().0[index]);
        let may_ask = self.answers.len() < MAX_UNANSWERED;
        match (head.kind(), head.inline().len(), body.len()) {
            (RecordKind::Put, 8, 0) => {}
            (RecordKind::Put, 8, len) => {
                // The program may be reading the window, so nothing reaches it before the tag is checked.
                self.open_in_place(body)?;
                context
                    .memory
                    .target(Span { address: word(0), len })
                    .ok_or(RecordError::Malformed)?
                    .copy_from_slice(body);
            }
            (RecordKind::Get, 16, 0) if may_ask && word(1) > 0 => {
                self.answers.push_back(Answer::Data(Span { address: word(0), len: word(1) as usize }));
                // Read now if there is room: the next message may release a lock that guards this memory.
                if self.answers.len() == 1 {
                    self.stream_out(context);
                    self.activate(context);
                }
            }
            (RecordKind::GetData, 0, 1..) => self.get_data(context, body)?,
            (RecordKind::Flush, 0, 0) if may_ask => self.answers.push_back(Answer::Flushed),
            (RecordKind::Flushed, 0, 0) if self.awaited.front().is_some_and(|awaited| awaited.data.is_none()) => {
                self.answered(context)
            }
            (RecordKind::Close, 0, 0) => return Err(Cause::Closed),
            _ => return Err(RecordError::Malformed.into()),
        }
        Ok(())
    }

    fn get_data<M: Memory>(&mut self, context: &mut ChannelContext<M, T>, body: &mut [u8]) -> Result<(), RecordError> {
        let Some(Awaited { data: Some(span), ticket }) = self.awaited.front_mut() else {
            return Err(RecordError::Malformed);
        };
        let part = Some(span.take(body.len())).filter(|part| part.len == body.len()).ok_or(RecordError::Malformed)?;
        match ticket {
            Some(_) => self.opener.open_body(Some(body), context.memory.target(part).ok_or(RecordError::Malformed)?)?,
            None => self.opener.open_body(None, body)?,
        }
        if span.len == 0 {
            self.answered(context);
        }
        Ok(())
    }

    fn answered<M>(&mut self, context: &mut ChannelContext<M, T>) {
        let ticket = self.awaited.pop_front().and_then(|awaited| awaited.ticket);
        context.events.extend(ticket.map(|ticket| Event::Completed(ticket, true)));
        if self.awaited.is_empty() {
            (self.fenced, self.reading) = (false, None);
        }
    }
}
