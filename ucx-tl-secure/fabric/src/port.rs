//! A rank's side of one port: it sorts arriving segments into streams, and puts the streams' bytes into the ring.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use secmpi_link::Token;

use crate::connection::{Connection, Ending, Key, Memories, Piece, Place};
use crate::doorbell::{Doorbell, News};
use crate::layout::{Address, INCOMING, MAX_SEGMENT, OUTGOING, Violation, segment_in_slot};
use crate::ring::{Consumer, Frame, Producer};
use crate::segment::{HEADER, Header, MAX_PAYLOAD};

/// Calls that may wait to be accepted. Further ones are hung up on, which tells their links to try again.
const MAX_CALLERS: usize = 4096;
/// Bounds the hang-ups that wait for room, far above the number of ranks in any job.
const MAX_CLOSING: usize = 1 << 20;
/// How long a write waits for the carrier to make room in the ring.
const ROOM_TIME: Duration = Duration::from_millis(2);

/// The outgoing ring, and what is done when the carrier breaks a rule.
struct Outlet {
    ring: Producer,
    doorbell: Doorbell,
    on_violation: Box<dyn Fn(Violation)>,
    /// The carrier has broken a rule, so the rings are not used again.
    is_broken: bool,
    /// A wait for room was in vain, as in an outage, and there has been none since.
    is_stalled: bool,
}

impl Outlet {
    /// Reports a violation, after which there is only the default value.
    #[inline]
    fn check<T: Default>(&mut self, outcome: Result<T, Violation>) -> T {
        outcome.unwrap_or_else(|violation| {
            if !std::mem::replace(&mut self.is_broken, true) {
                (self.on_violation)(violation);
            }
            T::default()
        })
    }

    /// Returns whether the ring had room.
    #[inline]
    fn send(&mut self, peer: Address, header: Header, payload: &[u8]) -> bool {
        let frame = Frame::Segment { peer, length: HEADER + payload.len() };
        let outcome = self.ring.push(frame, &[&header.encode(), payload]);
        let is_sent = self.check(outcome);
        if is_sent {
            self.doorbell.ring(News::Frames);
        }
        is_sent
    }

    #[inline]
    fn send_on(&mut self, key: Key, connection: &mut Connection, payload: &[u8]) -> bool {
        let header = connection.header(key);
        let is_sent = self.send(key.peer, header, payload);
        if is_sent {
            connection.note_sent(header, payload.len());
        }
        is_sent
    }

    /// As [`Self::send_on`], but waits a moment if the ring is full. Room needs only the fabric, and no other rank.
    /// Bytes that are refused would wait for the rank's next poll, which may come after a long computation.
    #[inline]
    fn send_patiently(&mut self, key: Key, connection: &mut Connection, payload: &[u8]) -> bool {
        let mut deadline = None;
        while !self.send_on(key, connection, payload) {
            let now = Instant::now();
            if self.is_stalled || now >= *deadline.get_or_insert(now + ROOM_TIME) {
                self.is_stalled = true;
                return false;
            }
            std::thread::yield_now();
        }
        self.is_stalled = false;
        true
    }

    fn has_room(&mut self) -> bool {
        let outcome = self.ring.has_room(MAX_SEGMENT);
        self.check(outcome)
    }
}

pub(crate) struct Port {
    outlet: Outlet,
    incoming: Consumer,
    memories: Memories,
    connections: BTreeMap<Key, Connection>,
    /// The streams that a poll looks at: those that have something to read, or wait to write.
    listed: Vec<Key>,
    callers: VecDeque<Key>,
    /// Dropped streams whose last segment has found no room yet.
    closing: Vec<Key>,
    /// How many pieces the streams have together. Frames are released when there is none.
    pieces: usize,
    /// Whether a poll has already reported some of them to the link.
    are_pieces_reported: bool,
    next_stream: u32,
    /// The bytes that were copied aside because the link did not read them at once.
    pub bytes_kept: u64,
}

impl Port {
    pub fn new(memories: Memories, socket: OwnedFd, on_violation: Box<dyn Fn(Violation)>) -> Self {
        let ring = Producer::new(memories.rings.clone(), OUTGOING);
        let doorbell = Doorbell::of_rank(memories.rings.clone(), socket);
        Self {
            outlet: Outlet { ring, doorbell, on_violation, is_broken: false, is_stalled: false },
            incoming: Consumer::new(memories.rings.clone(), INCOMING),
            memories,
            connections: BTreeMap::new(),
            listed: Vec::new(),
            callers: VecDeque::new(),
            closing: Vec::new(),
            pieces: 0,
            are_pieces_reported: false,
            next_stream: 0,
            bytes_kept: 0,
        }
    }

    /// The peer hears of the stream with its first bytes.
    pub fn dial(&mut self, peer: Address) -> Key {
        let key = Key { peer, stream: self.next_stream, is_dialled_here: true };
        self.next_stream = self.next_stream.wrapping_add(1);
        self.connections.insert(key, Connection::dialled());
        key
    }

    pub fn accept(&mut self) -> Option<Key> {
        self.callers.pop_front()
    }

    pub fn watch(&mut self, key: Key, token: Token, write: bool) {
        let connection = find(&mut self.connections, key);
        connection.token = Some(token);
        connection.watches_write = write;
        list(&mut self.listed, key, connection);
    }

    #[inline]
    pub fn read(&mut self, key: Key, buffer: &mut [u8]) -> io::Result<usize> {
        let connection = find(&mut self.connections, key);
        let pieces_before = connection.pieces.len();
        let count = connection.read(&self.memories, buffer);
        self.pieces -= pieces_before - connection.pieces.len();
        if connection.owes_window() {
            // If there is no room, a later poll sends it: a stream that had bytes to read is still listed.
            self.outlet.send_on(key, connection, &[]);
        }
        let ending = connection.ending;
        self.release_if_all_read();
        match (count, ending) {
            (1.., _) | (0, Some(Ending::Closed)) => Ok(count),
            (0, Some(Ending::Refused)) => Err(ErrorKind::ConnectionRefused.into()),
            (0, None) => Err(ErrorKind::WouldBlock.into()),
        }
    }

    #[inline]
    pub fn write(&mut self, key: Key, bytes: &[u8]) -> io::Result<usize> {
        let mut connection = find(&mut self.connections, key);
        if connection.window() < bytes.len() {
            // A rank that only sends may never poll, and a wider window may have arrived long ago.
            self.take_arrivals();
            connection = find(&mut self.connections, key);
        }
        if connection.ending.is_some() {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let allowed = &bytes[..bytes.len().min(connection.window())];
        let mut written = 0;
        for payload in allowed.chunks(MAX_PAYLOAD) {
            if !self.outlet.send_patiently(key, connection, payload) {
                break;
            }
            written += payload.len();
        }
        if written == 0 { Err(ErrorKind::WouldBlock.into()) } else { Ok(written) }
    }

    pub fn close(&mut self, key: Key) {
        let connection = self.connections.remove(&key).expect("a stream is dropped once");
        self.pieces -= connection.pieces.len();
        if connection.is_open && connection.ending.is_none() {
            self.closing.push(key);
            self.send_closes();
        }
    }

    /// Takes what has arrived, and appends the tokens of the streams that have work.
    #[inline]
    pub fn poll(&mut self, tokens: &mut Vec<Token>) {
        if self.outlet.is_broken {
            return;
        }
        if self.pieces > 0 && self.are_pieces_reported {
            self.keep_unread_pieces();
        }
        self.take_arrivals();
        self.are_pieces_reported = self.pieces > 0;
        if !self.closing.is_empty() {
            self.send_closes();
        }
        if !self.callers.is_empty() {
            tokens.push(Token::LISTENER);
        }
        self.listed.retain(|&key| {
            let Some(connection) = self.connections.get_mut(&key) else { return false };
            if connection.owes_window() && connection.token.is_some() {
                self.outlet.send_on(key, connection, &[]);
            }
            let is_writable = connection.watches_write && connection.window() > 0 && self.outlet.has_room();
            if connection.is_readable() || is_writable {
                tokens.extend(connection.token);
            }
            connection.is_listed = connection.is_readable() || connection.watches_write || connection.owes_window();
            connection.is_listed
        });
    }

    /// Asks the carrier to ring for news. Returns whether the rank may sleep until then.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.outlet.doorbell.silence();
        let wants_room = !self.listed.is_empty() || !self.closing.is_empty();
        self.outlet.doorbell.announce_sleep(wants_room);
        let mut tokens = Vec::new();
        self.poll(&mut tokens);
        tokens.is_empty()
    }

    /// One stream that is not being read must not hold up the ring.
    #[cold]
    fn keep_unread_pieces(&mut self) {
        for key in &self.listed {
            if let Some(connection) = self.connections.get_mut(key) {
                self.bytes_kept += connection.keep_pieces(&self.memories) as u64;
            }
        }
        self.pieces = 0;
        self.release_if_all_read();
    }

    #[inline]
    fn release_if_all_read(&mut self) {
        if self.pieces > 0 {
            return;
        }
        self.are_pieces_reported = false;
        if self.incoming.release(self.incoming.position()) {
            self.outlet.doorbell.ring(News::Room);
        }
    }

    #[inline]
    fn take_arrivals(&mut self) {
        if !self.outlet.is_broken {
            let outcome = self.take_frames();
            self.outlet.check(outcome);
            self.release_if_all_read();
        }
    }

    /// Nothing is released meanwhile, so this ends after one ring's worth at the latest.
    #[inline]
    fn take_frames(&mut self) -> Result<(), Violation> {
        while let Some((frame, offset)) = self.incoming.take()? {
            match frame {
                Frame::Segment { peer, length } => {
                    self.take_segment(peer, Piece { place: Place::Ring, offset, length })?
                }
                Frame::Lent { peer, length, slot } => {
                    self.take_segment(peer, Piece { place: Place::Pool, offset: segment_in_slot(slot), length })?
                }
                Frame::Gone { peer } => self.end_streams_to(peer),
            }
        }
        Ok(())
    }

    #[inline]
    fn take_segment(&mut self, peer: Address, segment: Piece) -> Result<(), Violation> {
        let length = segment.length.checked_sub(HEADER).ok_or(Violation::Frame)?;
        let header = Header::decode(self.memories.at(segment.place).read_array(segment.offset));
        let key = Key { peer, stream: header.stream, is_dialled_here: !header.is_from_caller };
        if header.opens && header.is_from_caller {
            self.take_call(key);
        }
        // A stream that was dropped here may still get what was under way.
        let Some(connection) = self.connections.get_mut(&key) else { return Ok(()) };
        connection.arrive(header, Piece { place: segment.place, offset: segment.offset + HEADER, length })?;
        self.pieces += usize::from(length > 0);
        list(&mut self.listed, key, connection);
        Ok(())
    }

    fn take_call(&mut self, key: Key) {
        if self.connections.contains_key(&key) {
            return;
        }
        if self.callers.len() < MAX_CALLERS {
            self.connections.insert(key, Connection::answered());
            self.callers.push_back(key);
        } else if self.closing.len() < MAX_CLOSING {
            self.closing.push(key);
        }
    }

    fn end_streams_to(&mut self, peer: Address) {
        let first = Key { peer, stream: 0, is_dialled_here: false };
        let last = Key { peer, stream: u32::MAX, is_dialled_here: true };
        for (&key, connection) in self.connections.range_mut(first..=last) {
            let was_answered = connection.received > 0;
            connection.ending.get_or_insert(if was_answered { Ending::Closed } else { Ending::Refused });
            list(&mut self.listed, key, connection);
        }
    }

    fn send_closes(&mut self) {
        while let Some(&key) = self.closing.last() {
            let header = Header {
                stream: key.stream,
                is_from_caller: key.is_dialled_here,
                opens: false,
                closes: true,
                limit: 0,
            };
            if !self.outlet.send(key.peer, header, &[]) {
                return;
            }
            self.closing.pop();
        }
    }
}

#[inline]
fn find(connections: &mut BTreeMap<Key, Connection>, key: Key) -> &mut Connection {
    connections.get_mut(&key).expect("a connection lasts as long as its stream")
}

#[inline]
fn list(listed: &mut Vec<Key>, key: Key, connection: &mut Connection) {
    if !std::mem::replace(&mut connection.is_listed, true) {
        listed.push(key);
    }
}
