//! One stream's state: go-back-N with a receive window. It does no I/O, and is given the time.
//!
//! A silent peer is retried for ever, since a rank may compute for hours without polling.

use crate::segment::{END, MAX_DATA, OPEN, PROBE, RESET, Segment};
use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::time::{Duration, Instant};

/// What each direction buffers.
const CAPACITY: usize = 256 << 10;
const IN_FLIGHT: u64 = 16 * MAX_DATA as u64;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(1);

pub(crate) struct Connection {
    /// What was written, from position `acknowledged` on.
    outgoing: VecDeque<u8>,
    acknowledged: u64,
    next: u64,
    peer_limit: u64,
    /// The position of our end, once the stream is closed.
    end: Option<u64>,
    incoming: VecDeque<u8>,
    received: u64,
    announced_limit: u64,
    peer_ended: bool,
    heard: bool,
    owes_acknowledgement: bool,
    /// Acknowledgements in a row that brought nothing new. Three suggest a loss.
    repeats: u32,
    /// Going back again before this position is acknowledged would only answer our own duplicates.
    recovering_until: u64,
    retry_at: Option<Instant>,
    retry_after: Duration,
    failure: Option<ErrorKind>,
}

impl Connection {
    pub fn new(opener: bool) -> Self {
        Self {
            outgoing: VecDeque::new(),
            acknowledged: 0,
            next: 0,
            peer_limit: CAPACITY as u64,
            end: None,
            incoming: VecDeque::new(),
            received: 0,
            announced_limit: CAPACITY as u64,
            peer_ended: false,
            heard: !opener,
            owes_acknowledgement: true,
            repeats: 0,
            recovering_until: 0,
            retry_at: None,
            retry_after: FIRST_RETRY,
            failure: None,
        }
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.incoming.is_empty() && !self.peer_ended {
            return Err(self.failure.unwrap_or(ErrorKind::WouldBlock).into());
        }
        let length = self.incoming.read(buffer)?;
        self.owes_acknowledgement |= self.limit() - self.announced_limit >= CAPACITY as u64 / 2;
        Ok(length)
    }

    pub fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        match (self.failure, data.len().min(CAPACITY - self.outgoing.len())) {
            (Some(failure), _) => Err(failure.into()),
            (None, 0) if !data.is_empty() => Err(ErrorKind::WouldBlock.into()),
            (None, length) => {
                self.outgoing.extend(&data[..length]);
                Ok(length)
            }
        }
    }

    /// What was written is still delivered, and then the end. What arrives from now on is discarded.
    pub fn close(&mut self) {
        self.end.get_or_insert(self.written());
        self.incoming = VecDeque::new();
    }

    pub fn fail(&mut self, failure: ErrorKind) {
        self.failure.get_or_insert(failure);
    }

    /// Whether the peer has all that was written, or never will.
    pub fn is_settled(&self) -> bool {
        self.failure.is_some() || self.acknowledged == self.last()
    }

    pub fn is_finished(&self) -> bool {
        self.end.is_some()
            && (self.failure.is_some() || self.is_settled() && self.peer_ended && !self.owes_acknowledgement)
    }

    pub fn receive(&mut self, segment: &Segment) {
        if segment.has(RESET) {
            return self.fail(ErrorKind::ConnectionReset);
        }
        if !std::mem::replace(&mut self.heard, true) {
            (self.retry_at, self.retry_after) = (None, FIRST_RETRY);
        }
        let bare = segment.data.is_empty() && !segment.has(OPEN | END | PROBE);
        self.owes_acknowledgement |= !bare;
        self.note_progress(segment, bare);
        let Some(fresh) =
            self.received.checked_sub(segment.position).and_then(|seen| segment.data.get(seen as usize..))
        else {
            return;
        };
        if self.peer_ended || self.incoming.len() + fresh.len() > CAPACITY {
            return;
        }
        if self.end.is_none() {
            self.incoming.extend(fresh);
        }
        self.peer_ended = segment.has(END);
        self.received += fresh.len() as u64 + u64::from(self.peer_ended);
    }

    fn note_progress(&mut self, segment: &Segment, bare: bool) {
        self.peer_limit = self.peer_limit.max(segment.limit);
        if (self.acknowledged + 1..=self.last()).contains(&segment.received) {
            self.outgoing.drain(..self.outgoing.len().min((segment.received - self.acknowledged) as usize));
            self.acknowledged = segment.received;
            self.next = self.next.max(self.acknowledged);
            (self.repeats, self.retry_at, self.retry_after) = (0, None, FIRST_RETRY);
        } else if bare && segment.received == self.acknowledged && self.next > self.acknowledged {
            self.repeats = self.repeats.saturating_add(1);
            if self.repeats == 3 && self.acknowledged >= self.recovering_until {
                self.go_back();
            }
        }
    }

    /// The next segment to send, encoded. `label` gives its port, number and direction.
    pub fn transmit(&mut self, label: Segment, now: Instant) -> Option<Vec<u8>> {
        if self.failure.is_some() {
            return None;
        }
        let overdue = self.retry_at.is_some_and(|time| time <= now);
        if overdue {
            self.go_back();
            (self.retry_at, self.retry_after) = (None, LAST_RETRY.min(self.retry_after * 2));
        }
        if !self.heard || !self.is_settled() {
            self.retry_at.get_or_insert(now + self.retry_after);
        }
        let position = self.next;
        let stop = self.written().min(self.peer_limit).min(self.acknowledged + IN_FLIGHT);
        let length = MAX_DATA.min(stop.saturating_sub(position) as usize);
        let ends = self.end == Some(position + length as u64);
        if length == 0 && !ends && !overdue && !self.owes_acknowledgement {
            return None;
        }
        self.next += length as u64 + u64::from(ends);
        (self.owes_acknowledgement, self.announced_limit) = (false, self.limit());
        let flag = |flag, set| if set { flag } else { 0 };
        let flags = label.flags | flag(OPEN, !self.heard) | flag(END, ends) | flag(PROBE, overdue);
        let header = Segment { flags, position, received: self.received, limit: self.announced_limit, ..label };
        let mut encoded = header.encode();
        self.copy_outgoing((position - self.acknowledged) as usize, length, &mut encoded);
        Some(encoded)
    }

    fn copy_outgoing(&self, start: usize, length: usize, out: &mut Vec<u8>) {
        let (front, back) = self.outgoing.as_slices();
        let within = |part: &[u8], offset: usize| offset.min(part.len());
        out.extend(&front[within(front, start)..within(front, start + length)]);
        let (start, stop) = (start.saturating_sub(front.len()), (start + length).saturating_sub(front.len()));
        out.extend(&back[within(back, start)..within(back, stop)]);
    }

    fn go_back(&mut self) {
        self.recovering_until = self.recovering_until.max(self.next);
        self.next = self.acknowledged;
    }

    fn written(&self) -> u64 {
        self.end.unwrap_or(self.acknowledged + self.outgoing.len() as u64)
    }

    fn last(&self) -> u64 {
        self.written() + u64::from(self.end.is_some())
    }

    fn limit(&self) -> u64 {
        self.received + (CAPACITY - self.incoming.len()) as u64
    }
}
