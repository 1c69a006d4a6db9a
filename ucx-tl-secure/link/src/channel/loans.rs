//! Long records that are sealed into the stream's own pages, and the reports that free those.

use super::send::MAX_TAIL;
use super::{CACHE_LINE, Channel};
use crate::Stream;
use crate::buffer::CAPACITY;
use crate::state::Shared;
use secmpi_wire::record::{Body, HEAD, Kind, RecordError};
use std::ops::Range;

/// For a shorter body, lending pages costs more than the copy that it saves.
const LEAST: usize = 24 << 10;
/// So many lent bytes are worth a report that travels alone.
const REPORT_AFTER: usize = 500 << 10;

/// The part of a loan that is to be written.
type Sealed = Result<Range<usize>, RecordError>;

#[derive(Default)]
pub(super) struct Loans {
    /// Our lent records that the peer has not reported.
    open: usize,
    /// The peer's that we have read and not reported, and their bytes.
    unreported: (u32, usize),
}

impl<S: Stream, T> Channel<S, T> {
    /// Seals a record into a new loan, behind a copy of what waits in the outbox, if that is possible and pays.
    #[inline]
    pub(super) fn seal_loan(&mut self, kind: Kind, id: u8, inline: &[u8], body: &[u8]) -> Option<Sealed> {
        if body.len() < LEAST || self.blocked.is_some() || self.outbox.len() > MAX_TAIL || !self.sealer.can_lend() {
            return None;
        }
        self.recall();
        let at = self.outbox.len().next_multiple_of(CACHE_LINE);
        let (waiting, start) = (self.outbox.start..self.outbox.end, at - self.outbox.len());
        let pages = self.stream.begin_loan(at + HEAD + body.len())?;
        self.loans.open += 1;
        pages[start..at].copy_from_slice(&self.outbox.bytes()[waiting]);
        Some(self.sealer.seal_lent(kind, id, inline, body, &mut pages[at..]).map(|length| start..at + length))
    }

    /// What the stream leaves goes to the outbox, and so does a short tail beyond the last whole segment if `more_follows`.
    pub(super) fn write_loan<M>(&mut self, shared: &mut Shared<M, T>, sealed: Sealed, more_follows: bool) {
        let Range { start, end } = match sealed {
            Ok(range) => range,
            Err(error) => return self.give_up(shared, error.into()),
        };
        shared.stats.sealed += (end - start - self.outbox.len()) as u64;
        let tail = Some((end - start) % self.segment).filter(|&tail| more_follows && tail <= MAX_TAIL).unwrap_or(0);
        let written = self.stream.write_loan(start..end - tail);
        let rest = start + self.taken(shared, written)..end;
        self.blocked = (rest.len() > tail).then_some(0);
        self.outbox.start = self.outbox.end;
        shared.pool.lend(&mut self.outbox);
        self.outbox.move_to(rest.len().next_multiple_of(CACHE_LINE) - rest.len());
        self.outbox.append(&self.stream.loan()[rest]);
    }

    /// Notes that a lent record has left the stream.
    pub(super) fn read_loan<M>(&mut self, shared: &mut Shared<M, T>, length: usize) {
        let (count, bytes) = &mut self.loans.unreported;
        (*count, *bytes) = (count.saturating_add(1), bytes.saturating_add(length));
        if *bytes >= REPORT_AFTER && self.blocked.is_none() {
            self.write(shared);
            self.activate(shared);
        }
    }

    /// Adds a report to the outbox, if it is about to be written anyway or one is due.
    #[inline]
    pub(super) fn report_loans<M>(&mut self, shared: &mut Shared<M, T>) {
        let (count, bytes) = self.loans.unreported;
        let is_wanted = count > 0 && (bytes >= REPORT_AFTER || !self.outbox.is_empty());
        if is_wanted && self.blocked.is_none() && self.outbox.end + HEAD <= CAPACITY {
            self.loans.unreported = (0, 0);
            self.seal(shared, Kind::Read, 0, &count.to_le_bytes(), Body::NONE);
        }
    }

    pub(super) fn end_loans(&mut self, count: u32) -> Result<(), RecordError> {
        self.loans.open = self.loans.open.checked_sub(count as usize).ok_or(RecordError::Malformed)?;
        self.stream.end_loans(count as usize);
        Ok(())
    }

    /// Nothing may follow the closing record.
    pub(super) fn forget_reports(&mut self) {
        self.loans.unreported = (0, 0);
    }
}
