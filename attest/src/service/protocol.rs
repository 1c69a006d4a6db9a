//! Between a launcher and a stand-alone service: one call and its reply on each mutual TLS connection. Before
//! the call stands an `Option<Mandate>`, which a node gives in place of an owner's key.

use crate::bytes::Bytes;
use crate::error::Refusal;
use crate::evidence::{Request, Response};
use crate::service::admission::Step;
use crate::session::{Session, Start};
use secmpi_proto::frame;
use secmpi_wire::{JobId, SignedRoster};
use serde::{Deserialize, Serialize};
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

pub(super) const ALPN: &[u8] = b"secmpi-attest/2";
/// Room for the largest response of a node, or for the names of 65,536 nodes.
pub(super) const MAX_CALL: usize = 4 << 20;
/// All that is read of a caller before it is known.
pub(super) const MAX_MANDATE: usize = 512;
pub(super) const MAX_REPLY: usize = 32 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Call {
    Policy,
    Begin {
        name: String,
        session: Session,
        start: Start,
    },
    /// `simulated_roots` are the owner's own, such as the authority of one `--local` run.
    Advance {
        job: JobId,
        name: String,
        /// Of the session that the request was begun for.
        exporter: [u8; 32],
        response: Response,
        simulated_roots: Vec<Bytes>,
    },
    Roster {
        job: JobId,
        names: Vec<String>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    Policy(String),
    Begun {
        request: Request,
        interval: Duration,
    },
    Step(Step),
    Roster(SignedRoster),
    Refused(Refusal),
    Failed(String),
    /// A limit was reached and nothing was done: call again later.
    Busy,
    /// The caller is no listed owner, and has no mandate of one.
    Unlisted,
}

impl Call {
    /// Whether a node may make this call, under a mandate for `own`.
    pub fn is_within(&self, own: JobId) -> bool {
        match self {
            Self::Policy => true,
            Self::Begin { session: Session { job, .. }, .. } | Self::Advance { job, .. } => *job == own,
            Self::Roster { .. } => false,
        }
    }
}

pub(super) fn send(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&frame::encode(message))?;
    stream.flush()
}

/// A socket with one deadline for all that is done on it, which a peer cannot stretch by trickling bytes.
pub(super) struct Timed {
    socket: TcpStream,
    deadline: Instant,
}

impl Timed {
    pub fn new(socket: TcpStream, limit: Duration) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        Ok(Self { socket, deadline: Instant::now() + limit })
    }

    pub fn allow(&mut self, limit: Duration) {
        self.deadline = Instant::now() + limit;
    }

    fn within_deadline<T>(&mut self, work: impl FnOnce(&mut TcpStream) -> io::Result<T>) -> io::Result<T> {
        let left = self.deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        let left = Some(left.ok_or(ErrorKind::TimedOut)?);
        self.socket.set_read_timeout(left).and_then(|()| self.socket.set_write_timeout(left))?;
        work(&mut self.socket)
            .map_err(|e| if e.kind() == ErrorKind::WouldBlock { ErrorKind::TimedOut.into() } else { e })
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.within_deadline(|socket| socket.read(buffer))
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.within_deadline(|socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
