//! The sending half of one connection: it seals records into a buffer, and writes that to the socket.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SendFlags;
use secmpi_wire::record::{Body, HEAD, RecordKind, Sealer};

pub(crate) struct Writer {
    socket: Arc<OwnedFd>,
    sealer: Sealer,
    /// It grows to the size of the largest batch, and is used again for the next.
    buffer: Vec<u8>,
    /// The part of the buffer that the socket has yet to take.
    start: usize,
    end: usize,
}

impl Writer {
    /// `socket` does not block.
    pub fn new(socket: Arc<OwnedFd>, sealer: Sealer) -> Self {
        Self { socket, sealer, buffer: Vec::new(), start: 0, end: 0 }
    }

    pub fn unsent(&self) -> usize {
        self.end - self.start
    }

    pub fn seal(&mut self, kind: RecordKind, body: &[u8]) {
        let record = self.end..self.end + HEAD + body.len();
        if self.buffer.len() < record.end {
            self.buffer.resize(record.end, 0);
        }
        self.end = record.end;
        let sealed = self.sealer.seal(kind, 0, &[], Body::From(body), &mut self.buffer[record]);
        sealed.expect("only a forked child cannot seal");
    }

    /// Fails with `WouldBlock` unless the socket takes all that was sealed.
    pub fn send(&mut self) -> io::Result<()> {
        self.send_with(SendFlags::NOSIGNAL)
    }

    /// As [`Self::send`], and keeps TCP from joining later bytes to these. A joined segment leaves only when the link
    /// has room for all of it.
    pub fn send_apart(&mut self) -> io::Result<()> {
        self.send_with(SendFlags::NOSIGNAL | SendFlags::EOR)
    }

    fn send_with(&mut self, flags: SendFlags) -> io::Result<()> {
        while self.start < self.end {
            self.start += rustix::net::send(&self.socket, &self.buffer[self.start..self.end], flags)?;
        }
        self.start = 0;
        self.end = 0;
        Ok(())
    }

    /// Fails with `WouldBlock` while the socket still has much to send. It would take more, but whatever came next would
    /// wait behind that.
    pub fn ensure_room(&self) -> io::Result<()> {
        let mut socket = [PollFd::new(&self.socket, PollFlags::OUT)];
        let is_ready = rustix::io::retry_on_intr(|| poll(&mut socket, Some(&Timespec::default())))? > 0;
        if is_ready { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
    }

    /// Frees the buffer if it is empty.
    pub fn shrink(&mut self) {
        if self.end == 0 {
            self.buffer = Vec::new();
        }
    }
}
