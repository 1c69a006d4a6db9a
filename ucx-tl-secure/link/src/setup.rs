//! A handshake on a stream that does not block.

use crate::Stream;
use secmpi_wire::handshake::{Handshake, HandshakeError, Interface, Session};
use std::io::{self, ErrorKind};

#[derive(Debug, thiserror::Error)]
pub(crate) enum SetupError {
    #[error(transparent)]
    Stream(#[from] io::Error),
    #[error(transparent)]
    Handshake(#[from] HandshakeError),
}

pub(crate) struct Setup<S> {
    pub(crate) stream: S,
    pub(crate) handshake: Handshake,
    /// What the stream has not yet taken. It must precede the first record.
    pub(crate) unsent: Vec<u8>,
    /// Whether the stream has taken a byte, and so is connected.
    pub(crate) connected: bool,
}

impl<S: Stream> Setup<S> {
    pub(crate) fn new(stream: S, handshake: Handshake) -> Self {
        Self { stream, handshake, unsent: Vec::new(), connected: false }
    }

    /// Goes as far as the stream allows.
    pub(crate) fn advance(
        &mut self,
        mut welcome: impl FnMut(&Interface) -> bool,
    ) -> Result<Option<Session>, SetupError> {
        loop {
            self.write()?;
            let count = match self.stream.read(self.handshake.input()) {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "the other end hung up").into()),
                Ok(count) => count,
                Err(error) if is_transient(&error) => return Ok(None),
                Err(error) => return Err(error.into()),
            };
            if let Some(outcome) = self.handshake.received(count, &mut welcome).transpose() {
                // The verdict or the alert tells the other end why. If the stream broke, the next read shows it.
                let _ = self.write();
                return Ok(Some(outcome?));
            }
        }
    }

    fn write(&mut self) -> io::Result<()> {
        self.handshake.output(&mut self.unsent);
        while !self.unsent.is_empty() {
            match self.stream.write(&self.unsent) {
                Ok(0) => break,
                Ok(count) => {
                    self.unsent.drain(..count);
                    self.connected = true;
                }
                Err(error) if is_transient(&error) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

pub(crate) fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

pub(crate) fn is_hang_up(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)
}

/// Whether the process or the system has no file descriptor left (EMFILE, ENFILE).
pub(crate) fn is_out_of_files(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(23 | 24))
}
