//! The state of one stream: what has arrived, and the windows in both directions.

use std::collections::VecDeque;
use std::io::Read;
use std::rc::Rc;

use secmpi_link::Token;

use crate::layout::{Address, Violation, WINDOW};
use crate::segment::Header;
use crate::shared::SharedMemory;

/// What a caller may send before it is answered. So calls that wait to be accepted take little memory.
const FIRST_WINDOW: u64 = 4 << 10;
/// A window is widened by a segment of its own once it can grow by this much.
const WINDOW_STEP: u64 = WINDOW as u64 / 4;

/// Names a stream within its port. The streams to one peer sort together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub peer: Address,
    pub stream: u32,
    pub is_dialled_here: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Place {
    Ring,
    Pool,
}

/// Bytes of a stream that still lie in shared memory.
pub(crate) struct Piece {
    pub place: Place,
    pub offset: usize,
    pub length: usize,
}

/// The two places where segments arrive.
pub(crate) struct Memories {
    pub rings: Rc<SharedMemory>,
    pub pool: SharedMemory,
}

impl Memories {
    #[inline]
    pub fn at(&self, place: Place) -> &SharedMemory {
        match place {
            Place::Ring => &self.rings,
            Place::Pool => &self.pool,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Closed,
    /// There was no such port.
    Refused,
}

#[derive(Default)]
pub(crate) struct Connection {
    /// Bytes that the link did not read in the poll that brought them. They come before the pieces.
    kept: VecDeque<u8>,
    pub pieces: VecDeque<Piece>,
    /// Counts of bytes, each from the stream's beginning: arrived, read by the link, and allowed to the peer.
    pub received: u64,
    read: u64,
    granted: u64,
    /// The same for the other direction: sent, and allowed by the peer.
    sent: u64,
    limit: u64,
    /// Whether the peer has heard of this stream.
    pub is_open: bool,
    pub ending: Option<Ending>,
    pub token: Option<Token>,
    pub watches_write: bool,
    /// Whether it is in the port's list of streams that a poll looks at.
    pub is_listed: bool,
}

impl Connection {
    pub fn dialled() -> Self {
        Self { limit: FIRST_WINDOW, ..Self::default() }
    }

    pub fn answered() -> Self {
        Self { granted: FIRST_WINDOW, is_open: true, ..Self::default() }
    }

    #[inline]
    pub fn arrive(&mut self, header: Header, payload: Piece) -> Result<(), Violation> {
        self.received += payload.length as u64;
        if self.received > self.granted {
            return Err(Violation::Window);
        }
        if payload.length > 0 {
            self.pieces.push_back(payload);
        }
        self.limit = self.limit.max(header.limit);
        if header.closes {
            self.ending = Some(Ending::Closed);
        }
        Ok(())
    }

    /// Copies out as much as has arrived and fits, and returns how much that was.
    #[inline]
    pub fn read(&mut self, memories: &Memories, buffer: &mut [u8]) -> usize {
        let mut filled = self.kept.len().min(buffer.len());
        if filled > 0 {
            self.kept.read_exact(&mut buffer[..filled]).expect("that much is kept");
            if self.kept.is_empty() {
                self.kept = VecDeque::new();
            }
        }
        while filled < buffer.len()
            && let Some(piece) = self.pieces.front_mut()
        {
            let count = piece.length.min(buffer.len() - filled);
            memories.at(piece.place).read(piece.offset, &mut buffer[filled..filled + count]);
            filled += count;
            piece.offset += count;
            piece.length -= count;
            if piece.length == 0 {
                self.pieces.pop_front();
            }
        }
        self.read += filled as u64;
        filled
    }

    /// Moves the pieces to private memory, so that their frames can be released. Returns how many bytes they had.
    pub fn keep_pieces(&mut self, memories: &Memories) -> usize {
        let before = self.kept.len();
        for piece in self.pieces.drain(..) {
            let mut bytes = vec![0; piece.length];
            memories.at(piece.place).read(piece.offset, &mut bytes);
            self.kept.extend(bytes);
        }
        self.kept.len() - before
    }

    #[inline]
    pub fn is_readable(&self) -> bool {
        self.read < self.received || self.ending.is_some()
    }

    /// How many more bytes the peer allows.
    #[inline]
    pub fn window(&self) -> usize {
        (self.limit - self.sent).min(WINDOW as u64) as usize
    }

    #[inline]
    pub fn owes_window(&self) -> bool {
        self.is_open && self.ending.is_none() && self.read + WINDOW as u64 - self.granted >= WINDOW_STEP
    }

    /// The header for the next segment. Every segment widens the peer's window.
    #[inline]
    pub fn header(&self, key: Key) -> Header {
        Header {
            stream: key.stream,
            is_from_caller: key.is_dialled_here,
            opens: !self.is_open,
            closes: false,
            limit: self.read + WINDOW as u64,
        }
    }

    #[inline]
    pub fn note_sent(&mut self, header: Header, payload: usize) {
        self.is_open = true;
        self.granted = header.limit;
        self.sent += payload as u64;
    }
}
