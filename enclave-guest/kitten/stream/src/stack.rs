//! All the streams of one VM, over whatever carries its packets.

use crate::connection::Connection;
use crate::frame::Address;
use crate::segment::{FROM_OPENER, OPEN, RESET, Segment};
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

/// Streams that wait for `accept`, on each port. More are ignored, and an honest opener tries again.
const BACKLOG: usize = 64;
/// Packets taken in one `poll`, so that a flood cannot keep the caller in it.
const BATCH: usize = 32;

/// Carries packets, and may lose, repeat, reorder or alter them.
pub trait Carrier: Send {
    fn send(&mut self, to: Address, payload: &[u8]) -> io::Result<()>;
    /// A packet and its sender, if one waits.
    fn receive(&mut self) -> io::Result<Option<(Address, &[u8])>>;
    /// Sleeps until a packet may have come, or for some milliseconds.
    fn wait(&mut self) -> io::Result<()>;
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    peer: Address,
    port: u8,
    number: u32,
    opened_here: bool,
}

impl Key {
    fn label(self) -> Segment<'static> {
        Segment {
            flags: FROM_OPENER * u8::from(self.opened_here),
            port: self.port,
            number: self.number,
            ..Segment::default()
        }
    }
}

struct StackState {
    carrier: Box<dyn Carrier>,
    connections: BTreeMap<Key, Connection>,
    backlogs: BTreeMap<u8, VecDeque<Key>>,
    next_number: u32,
}

/// Nothing moves unless someone calls [`Stack::poll`]. Clones share their streams.
#[derive(Clone)]
pub struct Stack(Arc<Mutex<StackState>>);

/// A byte stream that never blocks. Dropping it closes it.
pub struct Stream {
    stack: Stack,
    key: Key,
}

impl Stack {
    /// `first_number` should be random, so that a peer does not take a new stream for one of an earlier life.
    pub fn new(carrier: impl Carrier + 'static, first_number: u32) -> Self {
        let (connections, backlogs) = Default::default();
        Self(Arc::new(Mutex::new(StackState {
            carrier: Box::new(carrier),
            connections,
            backlogs,
            next_number: first_number,
        })))
    }

    /// Opens a stream, which can be written at once. It keeps trying until the peer is up and accepts on `port`.
    pub fn connect(&self, peer: Address, port: u8) -> Stream {
        let mut state = self.state();
        state.next_number = state.next_number.wrapping_add(1);
        let key = Key { peer, port, number: state.next_number, opened_here: true };
        state.connections.insert(key, Connection::new(true));
        Stream { stack: self.clone(), key }
    }

    /// Takes streams to `port` from now on.
    pub fn listen(&self, port: u8) {
        self.state().backlogs.entry(port).or_default();
    }

    /// Listens on `port`, and gives a stream if one has come.
    pub fn accept(&self, port: u8) -> Option<Stream> {
        let key = self.state().backlogs.entry(port).or_default().pop_front()?;
        Some(Stream { stack: self.clone(), key })
    }

    /// Sends what is due and takes in what has come. Tells whether anything came.
    pub fn poll(&self) -> io::Result<bool> {
        let state = &mut *self.state();
        // Sending first lets an acknowledgement travel with the answer that the caller writes before its next poll.
        state.transmit()?;
        let mut count = 0;
        while count < BATCH && state.receive()? {
            count += 1;
        }
        Ok(count > 0)
    }

    /// Polls, and sleeps briefly if nothing came.
    pub fn wait(&self) -> io::Result<()> {
        if self.poll()? { Ok(()) } else { self.state().carrier.wait() }
    }

    /// Whether every peer has all that was written to it, or has failed.
    pub fn is_settled(&self) -> bool {
        self.state().connections.values().all(Connection::is_settled)
    }

    fn state(&self) -> MutexGuard<'_, StackState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl StackState {
    fn transmit(&mut self) -> io::Result<()> {
        let now = Instant::now();
        for (key, connection) in &mut self.connections {
            while let Some(segment) = connection.transmit(key.label(), now) {
                self.carrier.send(key.peer, &segment)?;
            }
        }
        self.connections.retain(|_, connection| !connection.is_finished());
        Ok(())
    }

    fn receive(&mut self) -> io::Result<bool> {
        let Some((peer, payload)) = self.carrier.receive()? else { return Ok(false) };
        if payload.is_empty() {
            let streams = self.connections.iter_mut().filter(|(key, _)| key.peer == peer);
            streams.for_each(|(_, connection)| connection.fail(ErrorKind::HostUnreachable));
        }
        let Some(segment) = Segment::decode(payload) else { return Ok(true) };
        let key = Key { peer, port: segment.port, number: segment.number, opened_here: !segment.has(FROM_OPENER) };
        if let Some(connection) = self.connections.get_mut(&key) {
            connection.receive(&segment);
        } else if segment.has(OPEN) && !key.opened_here {
            if let Some(backlog) = self.backlogs.get_mut(&key.port).filter(|backlog| backlog.len() < BACKLOG) {
                backlog.push_back(key);
                self.connections.entry(key).or_insert(Connection::new(false)).receive(&segment);
            }
        } else if !segment.has(RESET) {
            self.carrier.send(peer, &Segment { flags: key.label().flags | RESET, ..key.label() }.encode())?;
        }
        Ok(true)
    }
}

impl Stream {
    fn with<T>(&self, action: impl FnOnce(&mut Connection) -> T) -> T {
        action(self.stack.state().connections.get_mut(&self.key).expect("a connection outlives its stream"))
    }
}

impl io::Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.with(|connection| connection.read(buffer))
    }
}

impl io::Write for Stream {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.with(|connection| connection.write(data))
    }

    /// Sends what the window allows now.
    fn flush(&mut self) -> io::Result<()> {
        self.stack.state().transmit()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.with(Connection::close);
    }
}
