//! Long transfers: the put under way, and the answers to the peer's gets.

use super::{Answer, Awaited, Channel};
use crate::buffer::CAPACITY;
use crate::context::ChannelContext;
use crate::settings::TURN;
use crate::{Memory, Span, Stream};
use secmpi_wire::record::{Body, HEAD, RecordError, RecordKind};

impl<S: Stream, T> Channel<S, T> {
    /// Seals the put and then the answers, a record at a time, each written while it is still in the cache.
    pub(super) fn stream_out<M: Memory>(&mut self, context: &mut ChannelContext<M, T>) {
        let end = context.stats.sealed + TURN as u64;
        while self.blocked.is_none() && !self.unwritable && (self.put.is_some() || !self.answers.is_empty()) {
            if context.stats.sealed >= end {
                return self.activate(context);
            }
            if let Some(mut put) = self.put.take() {
                let len = self.seal_data(context, put.from, Some(put.to));
                put.to = put.to.wrapping_add(put.from.take(len).len as u64);
                if put.from.len > 0 {
                    self.put = Some(put);
                } else {
                    // The owner may announce the data over another connection once the put is complete.
                    self.seal(context, RecordKind::Flush, 0, &[], Body::NONE);
                    self.unflushed = false;
                    self.awaited.push_back(Awaited { data: None, ticket: Some(put.ticket) });
                }
            } else if let Some(Answer::Data(mut span)) = self.answers.pop_front() {
                span.take(self.seal_data(context, span, None));
                if span.len > 0 {
                    self.answers.push_front(Answer::Data(span));
                }
            } else {
                self.seal(context, RecordKind::Flushed, 0, &[], Body::NONE);
            }
            self.write_batch(context);
        }
        context.pool.reclaim(&mut self.outbox);
    }

    /// Seals the front of `span`, as a put at `address` or else as get data, and returns how much of it that was.
    fn seal_data<M: Memory>(
        &mut self,
        context: &mut ChannelContext<M, T>,
        mut span: Span,
        address: Option<u64>,
    ) -> usize {
        context.pool.lend(&mut self.outbox);
        let (size, at) = (self.record_size, self.outbox.end);
        // The flush that ends a put needs room too.
        let out = &mut self.outbox.bytes()[at..CAPACITY - HEAD];
        let (kind, inline_len) = if address.is_some() { (RecordKind::Put, 8) } else { (RecordKind::GetData, 0) };
        let inline = |index: usize| address.unwrap_or(0).wrapping_add((index * size) as u64).to_le_bytes();

        let count = (span.len / size).min(out.len() / (HEAD + size)).min(context.settings.sealing_threads + 1).max(1);
        let span = span.take(count * size);
        let Some(data) = (if span.len == 0 { Some(&[][..]) } else { context.memory.source(span) }) else {
            self.account(context, Err(RecordError::Malformed));
            return 0;
        };
        let helpers = context.helpers.as_ref().filter(|_| count > 1);
        let together = helpers.and_then(|helpers| {
            let mut outcomes = vec![Ok(()); count];
            let records = self.sealer.reserve(count, size)?.zip(data.chunks(size)).zip(out.chunks_mut(HEAD + size));
            helpers.in_place_scope(|scope| {
                for (index, (((record, body), out), outcome)) in records.zip(&mut outcomes).enumerate() {
                    let seal = move || *outcome = record.seal(kind, &inline(index)[..inline_len], body, out);
                    if index + 1 < count { scope.spawn(move |_| seal()) } else { seal() }
                }
            });
            Some((data.len(), outcomes.into_iter().collect::<Result<(), _>>().map(|()| count * (HEAD + size))))
        });
        let (len, sealed) = together.unwrap_or_else(|| {
            let body = &data[..data.len().min(size)];
            (body.len(), self.sealer.seal(kind, 0, &inline(0)[..inline_len], Body::From(body), out))
        });
        self.account(context, sealed).map_or(0, |_| len)
    }
}
