//! Messages in TLS on a stream that never blocks.

use crate::messages::MAX_MESSAGE;
use rustls::Connection;
use secmpi_attest::Session;
use secmpi_proto::frame;
use secmpi_stream::Stream;
use secmpi_wire::{JobId, PublicKey, tls};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::{self, ErrorKind, Read, Write};

pub(crate) struct Channel {
    tls: Connection,
    stream: Stream,
    inbox: Vec<u8>,
}

impl Channel {
    pub fn new(tls: impl Into<Connection>, stream: Stream) -> Self {
        let mut tls = tls.into();
        tls.set_buffer_limit(None);
        Self { tls, stream, inbox: Vec::new() }
    }

    /// Queues a message. A broken channel shows at the next [`Self::receive`].
    pub fn send(&mut self, message: &impl Serialize) {
        let _ = self.tls.writer().write_all(&frame::encode(message)).and_then(|()| self.flush());
    }

    /// Whether the stream has yet to take some of what was sent.
    pub fn is_backed_up(&self) -> bool {
        self.tls.wants_write()
    }

    /// Moves what can be moved, and gives the next message if it is whole.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        loop {
            if let Some(message) = frame::take(&mut self.inbox, MAX_MESSAGE)? {
                return Ok(Some(message));
            }
            if !self.advance()? {
                return Ok(None);
            }
        }
    }

    /// Tells whether anything was read.
    pub fn advance(&mut self) -> io::Result<bool> {
        match self.tls.read_tls(&mut self.stream) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return self.flush().map(|()| false),
            Err(error) => return Err(error),
        }
        let state = self.tls.process_new_packets();
        // On an error this sends the alert that tells the other end.
        let _ = self.flush();
        let length = state.map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?.plaintext_bytes_to_read();
        self.tls.reader().take(length as u64).read_to_end(&mut self.inbox).map(|_| true)
    }

    /// The key that the other end has proved, once the handshake is complete.
    pub fn peer(&self) -> Option<PublicKey> {
        tls::peer_key(&self.tls)
    }

    /// This end's view of the connection. The handshake must be complete.
    pub fn session(&self, job: JobId, own: PublicKey) -> io::Result<Session> {
        let peer = self.peer().ok_or(ErrorKind::NotConnected)?;
        let (owner, node, exporter) = match &self.tls {
            Connection::Client(client) => (own, peer, tls::channel_binding(client)),
            Connection::Server(server) => (peer, own, tls::channel_binding(server)),
        };
        Ok(Session { job, owner, node, exporter: exporter.map_err(io::Error::other)? })
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.tls.wants_write() {
            match self.tls.write_tls(&mut self.stream) {
                Ok(_) => self.stream.flush()?,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
