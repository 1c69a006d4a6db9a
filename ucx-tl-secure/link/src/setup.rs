//! One stream on its way to being a connection: the call, the invitation, and the handshake. Nothing here blocks.

use crate::Stream;
use crate::call::{Call, INVITATION};
use secmpi_wire::handshake::{Handshake, HandshakeError, Interface, Session};
use std::io::{self, ErrorKind};

#[derive(Debug, thiserror::Error)]
pub(crate) enum SetupError {
    #[error(transparent)]
    Stream(#[from] io::Error),
    #[error(transparent)]
    Handshake(#[from] HandshakeError),
}

pub(crate) enum Stage {
    /// We have dialled, and wait for the invitation.
    Calling,
    /// We are invited, and the link has not yet let the handshake begin.
    Invited,
    /// Someone has dialled us. This is as much of the call as has arrived.
    Listening(Vec<u8>),
    /// The call has arrived, and the link has not yet invited the caller.
    Called,
    /// We have invited the caller, and wait for the first byte of its handshake.
    Inviting,
    /// The same, and this byte has arrived.
    Answering(u8),
    Handshake(Box<Handshake>),
}

pub(crate) struct Setup<S> {
    pub(crate) stream: S,
    pub(crate) stage: Stage,
    /// What a caller has claimed, if this end is the answerer.
    pub(crate) call: Option<Call>,
    /// What the stream has not yet taken. It must precede the first record.
    pub(crate) unsent: Vec<u8>,
    /// Whether the stream has taken a byte, and so is connected.
    pub(crate) connected: bool,
    /// What the network was last told: whether to report the stream when it is writable.
    pub(crate) watches_write: Option<bool>,
}

impl<S: Stream> Setup<S> {
    pub(crate) fn calling(stream: S, call: Call) -> Self {
        Self::new(stream, Stage::Calling, call.encode())
    }

    pub(crate) fn listening(stream: S) -> Self {
        Self::new(stream, Stage::Listening(Vec::new()), Vec::new())
    }

    fn new(stream: S, stage: Stage, unsent: Vec<u8>) -> Self {
        Self { stream, stage, call: None, unsent, connected: false, watches_write: None }
    }

    pub(crate) fn invite(&mut self) {
        self.unsent.push(INVITATION);
        self.stage = Stage::Inviting;
    }

    pub(crate) fn begin(&mut self, mut handshake: Handshake) -> Result<(), HandshakeError> {
        if let Stage::Answering(first_byte) = self.stage {
            handshake.input()[0] = first_byte;
            handshake.received(1, |_| false)?;
        }
        self.stage = Stage::Handshake(Box::new(handshake));
        Ok(())
    }

    /// Goes as far as the stream allows, or to a stage from which only the link can go on.
    pub(crate) fn advance(
        &mut self,
        mut welcome: impl FnMut(&Interface) -> bool,
    ) -> Result<Option<Session>, SetupError> {
        loop {
            self.write()?;
            let Stage::Handshake(handshake) = &mut self.stage else {
                if self.read_before_handshake()? {
                    continue;
                }
                return Ok(None);
            };
            let Some(count) = read(&mut self.stream, handshake.input())? else { return Ok(None) };
            if let Some(outcome) = handshake.received(count, &mut welcome).transpose() {
                // The verdict or the alert tells the other end why. If the stream broke, the next read shows it.
                let _ = self.write();
                return Ok(Some(outcome?));
            }
        }
    }

    /// Returns whether it has read something.
    fn read_before_handshake(&mut self) -> Result<bool, SetupError> {
        let wanted = match &self.stage {
            Stage::Answering(_) => return Ok(false),
            Stage::Listening(arrived) => Call::LEN - arrived.len(),
            // Where nothing is due, this finds out whether the other end has hung up.
            _ => 1,
        };
        let mut buffer = [0; Call::LEN];
        let Some(count) = read(&mut self.stream, &mut buffer[..wanted])? else { return Ok(false) };
        match (&mut self.stage, &buffer[..count]) {
            (Stage::Calling, [INVITATION]) => self.stage = Stage::Invited,
            (Stage::Inviting, &[first_byte]) => self.stage = Stage::Answering(first_byte),
            (Stage::Listening(arrived), bytes) => {
                arrived.extend_from_slice(bytes);
                if !Call::may_begin_with(arrived) {
                    return Err(HandshakeError::NotSectcp.into());
                }
                self.call = Call::decode(arrived);
                if self.call.is_some() {
                    self.stage = Stage::Called;
                }
            }
            _ => return Err(HandshakeError::NotSectcp.into()),
        }
        Ok(true)
    }

    fn write(&mut self) -> io::Result<()> {
        if let Stage::Handshake(handshake) = &mut self.stage {
            handshake.output(&mut self.unsent);
        }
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
        self.unsent.shrink_to_fit();
        Ok(())
    }
}

/// `None` if nothing has arrived.
fn read(stream: &mut impl Stream, buffer: &mut [u8]) -> io::Result<Option<usize>> {
    match stream.read(buffer) {
        Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the other end hung up")),
        Ok(count) => Ok(Some(count)),
        Err(error) if is_transient(&error) => Ok(None),
        Err(error) => Err(error),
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
