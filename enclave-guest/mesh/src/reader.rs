//! The receiving half of one connection: it reads records into a buffer, and opens them where they lie.

use std::io;
use std::os::fd::AsFd;

use secmpi_wire::record::{HEAD, MAX_BODY, Opener, RecordError, RecordKind};

/// The buffer of an idle connection. It grows whenever a read fills it.
const LEAST_BUFFER: usize = 4 << 10;
const MOST_BUFFER: usize = MAX_BODY + (64 << 10);

pub(crate) struct Reader {
    opener: Opener,
    buffer: Vec<u8>,
    /// The part of the buffer that was read and has yet to be opened.
    start: usize,
    end: usize,
}

pub(crate) enum Record<'a> {
    Packet(&'a [u8]),
    Heartbeat,
    Farewell(String),
}

impl Reader {
    pub fn new(opener: Opener) -> Self {
        Self { opener, buffer: vec![0; LEAST_BUFFER], start: 0, end: 0 }
    }

    /// Reads once. Returns whether that has emptied the socket.
    pub fn read(&mut self, socket: impl AsFd) -> io::Result<bool> {
        if self.end == self.buffer.len() {
            self.buffer.resize(MOST_BUFFER.min(4 * self.buffer.len()), 0);
        }
        self.buffer.copy_within(self.start..self.end, 0);
        self.end -= self.start;
        self.start = 0;

        let length = rustix::io::read(socket, &mut self.buffer[self.end..])?;
        if length == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.end += length;
        Ok(self.end < self.buffer.len())
    }

    /// Opens the next record, if all of it has been read.
    pub fn next(&mut self) -> Result<Option<Record<'_>>, RecordError> {
        let head = match self.opener.awaited() {
            Some(head) => head,
            None => {
                let Some(sealed) = self.buffer[self.start..self.end].first_chunk() else { return Ok(None) };
                self.start += HEAD;
                self.opener.open_head(sealed)?
            }
        };
        let Some(body) = self.buffer[self.start..self.end].get_mut(..head.body_len()) else { return Ok(None) };
        self.start += body.len();
        if !body.is_empty() {
            self.opener.open_body(None, body)?;
        }
        match head.kind() {
            RecordKind::Message if body.is_empty() => Ok(Some(Record::Heartbeat)),
            RecordKind::Message => Ok(Some(Record::Packet(body))),
            RecordKind::Close => Ok(Some(Record::Farewell(String::from_utf8_lossy(body).into_owned()))),
            _ => Err(RecordError::Malformed),
        }
    }

    /// Goes back to the buffer of an idle connection, if nothing waits in this one.
    pub fn shrink(&mut self) {
        if self.start == self.end && self.buffer.len() > LEAST_BUFFER {
            self.buffer = vec![0; LEAST_BUFFER];
            self.start = 0;
            self.end = 0;
        }
    }
}
