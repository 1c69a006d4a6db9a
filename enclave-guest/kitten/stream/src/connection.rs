//! One stream's state: go-back-N with a receive window. It does no I/O, and is given the time.
//!
//! Data is sent again only when the peer says that some is missing. Silence brings a probe, which carries our position
//! and so makes the peer say that. Many VMs may share one slow core, and to send a window again whenever an
//! acknowledgement is late would fill their queues with duplicates.
//!
//! A silent peer is probed for ever, since a rank may compute for hours without polling.

use crate::segment::{END, MAX_DATA, MISSING, OPEN, PROBE, RESET, Segment};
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
    /// The peer's last segment lay beyond what we have received.
    is_missing_data: bool,
    /// We have sent a probe since we last went back or made progress.
    is_probing: bool,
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
            is_missing_data: false,
            is_probing: false,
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
            self.restart_timer();
        }
        let bare = segment.data.is_empty() && !segment.has(OPEN | END | PROBE);
        self.owes_acknowledgement |= !bare;
        self.note_progress(segment);
        if !bare {
            self.is_missing_data = segment.position > self.received;
        }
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

    fn note_progress(&mut self, segment: &Segment) {
        self.peer_limit = self.peer_limit.max(segment.limit);
        if (self.acknowledged + 1..=self.last()).contains(&segment.received) {
            self.outgoing.drain(..self.outgoing.len().min((segment.received - self.acknowledged) as usize));
            self.acknowledged = segment.received;
            self.next = self.next.max(self.acknowledged);
            self.is_probing = false;
            self.restart_timer();
        }
        let reports_loss = segment.has(MISSING) && segment.received == self.acknowledged;
        // While we recover, reports still come for what we sent before. Only the answer to a probe is news.
        let is_news = self.acknowledged >= self.recovering_until || self.is_probing;
        if reports_loss && is_news {
            self.go_back();
        }
    }

    fn restart_timer(&mut self) {
        self.retry_at = None;
        self.retry_after = FIRST_RETRY;
    }

    /// The next segment to send, encoded. `label` gives its port, number and direction.
    pub fn transmit(&mut self, label: Segment, now: Instant) -> Option<Vec<u8>> {
        if self.failure.is_some() {
            return None;
        }
        let overdue = self.retry_at.is_some_and(|time| time <= now);
        if overdue {
            self.is_probing = true;
            self.retry_at = None;
            self.retry_after = LAST_RETRY.min(self.retry_after * 2);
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
        let flags = label.flags
            | flag(OPEN, !self.heard)
            | flag(END, ends)
            | flag(PROBE, overdue)
            | flag(MISSING, self.is_missing_data);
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
        self.is_probing = false;
        self.restart_timer();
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

#[cfg(test)]
mod tests {
    use super::*;

    fn due(connection: &mut Connection, now: Instant) -> Vec<Vec<u8>> {
        let label = Segment { flags: 0, port: 1, number: 1, position: 0, received: 0, limit: 0, data: &[] };
        std::iter::from_fn(|| connection.transmit(label, now)).collect()
    }

    fn deliver(segments: &[Vec<u8>], to: &mut Connection) {
        for segment in segments {
            to.receive(&Segment::decode(segment).unwrap());
        }
    }

    fn data_in(segments: &[Vec<u8>]) -> usize {
        segments.iter().map(|segment| Segment::decode(segment).unwrap().data.len()).sum()
    }

    #[test]
    fn a_slow_path_carries_each_byte_once() {
        const LENGTH: usize = 200_000;
        let mut sender = Connection::new(true);
        let mut receiver = Connection::new(false);
        assert_eq!(sender.write(&[7; LENGTH]).unwrap(), LENGTH);
        let mut now = Instant::now();
        let mut carried = 0;
        for _round_trip in 0..10 {
            // The sender's timer fires three times before anything arrives.
            let mut queued = Vec::new();
            for _ in 0..4 {
                queued.extend(due(&mut sender, now));
                now += LAST_RETRY;
            }
            carried += data_in(&queued);
            deliver(&queued, &mut receiver);
            deliver(&due(&mut receiver, now), &mut sender);
        }
        assert!(sender.is_settled());
        assert_eq!(carried, LENGTH);
    }

    #[test]
    fn a_probe_finds_that_the_last_segment_was_lost() {
        let mut sender = Connection::new(true);
        let mut receiver = Connection::new(false);
        sender.write(b"last").unwrap();
        let start = Instant::now();
        assert_eq!(data_in(&due(&mut sender, start)), 4);

        let later = start + FIRST_RETRY;
        deliver(&due(&mut sender, later), &mut receiver);
        deliver(&due(&mut receiver, later), &mut sender);
        deliver(&due(&mut sender, later), &mut receiver);
        assert_eq!(receiver.read(&mut [0; 8]).unwrap(), 4);
    }
}
