//! The commands' side of the protocol.

use std::io::{self, BufReader, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use super::error::SupervisorError;
use super::framing;
use super::messages::{CONTROL_SOCKET, CaptureSummary, NodeStatus, SupervisorReply, SupervisorRequest};
use crate::socket::connect_in;

/// Time for many emulated guests to end on a busy host.
const REPLY_LIMIT: Duration = Duration::from_secs(120);

/// One connection to a supervisor.
#[derive(Debug)]
pub struct SupervisorClient {
    socket: BufReader<UnixStream>,
}

impl SupervisorClient {
    pub(super) fn over(socket: UnixStream) -> Self {
        Self { socket: BufReader::new(socket) }
    }

    /// Connects to the supervisor that keeps its state in `directory`.
    pub fn connect(directory: &Path) -> Result<Self, SupervisorError> {
        Self::connect_if_running(directory)?.ok_or(SupervisorError::NotRunning)
    }

    /// Gives `None` if no supervisor was started in `directory`, or if it has ended.
    pub fn connect_if_running(directory: &Path) -> Result<Option<Self>, SupervisorError> {
        use ErrorKind::{ConnectionRefused, NotADirectory, NotFound};
        match connect_in(directory, CONTROL_SOCKET) {
            Ok(socket) => Ok(Some(Self::over(socket))),
            Err(error) if matches!(error.kind(), NotFound | NotADirectory | ConnectionRefused) => Ok(None),
            Err(error) => Err(SupervisorError::Unreachable(error)),
        }
    }

    pub fn nodes(&mut self) -> Result<Vec<NodeStatus>, SupervisorError> {
        expect_nodes(self.ask(&SupervisorRequest::List)?)
    }

    /// Begins to return these nodes to their measured state.
    pub fn reset(&mut self, names: Vec<String>) -> Result<Vec<NodeStatus>, SupervisorError> {
        expect_nodes(self.ask(&SupervisorRequest::Reset(names))?)
    }

    /// The DER certificate of the authority, made for this cluster alone, that certified its software TPMs.
    pub fn tpm_authority(&mut self) -> Result<Option<Vec<u8>>, SupervisorError> {
        match self.ask(&SupervisorRequest::TpmAuthority)? {
            SupervisorReply::TpmAuthority(certificate) => Ok(certificate),
            _ => Err(SupervisorError::UnexpectedReply),
        }
    }

    /// Returns when the nodes are gone, with the summary of their packet capture if there is one.
    pub fn down(&mut self) -> Result<Option<CaptureSummary>, SupervisorError> {
        match self.ask(&SupervisorRequest::Down)? {
            SupervisorReply::Ended(capture) => Ok(capture),
            // A cluster that was started before an upgrade must come down too, and its supervisor answers with this.
            SupervisorReply::Nodes(_) => Ok(None),
            _ => Err(SupervisorError::UnexpectedReply),
        }
    }

    pub(super) fn keep(&mut self) -> Result<(), SupervisorError> {
        match self.ask(&SupervisorRequest::Keep)? {
            SupervisorReply::Kept => Ok(()),
            _ => Err(SupervisorError::UnexpectedReply),
        }
    }

    /// Waits, for as long as it takes, for the reply that a new supervisor sends unasked.
    pub(super) fn await_start(&mut self) -> Result<Vec<NodeStatus>, SupervisorError> {
        expect_nodes(self.receive()?)
    }

    pub(super) fn socket(&self) -> &UnixStream {
        self.socket.get_ref()
    }

    fn ask(&mut self, request: &SupervisorRequest) -> Result<SupervisorReply, SupervisorError> {
        self.socket().set_read_timeout(Some(REPLY_LIMIT)).map_err(connection_error)?;
        framing::send(self.socket(), request).map_err(connection_error)?;
        self.receive()
    }

    fn receive(&mut self) -> Result<SupervisorReply, SupervisorError> {
        match framing::receive(&mut self.socket).map_err(connection_error)? {
            None => Err(SupervisorError::Vanished),
            Some(SupervisorReply::Refused(refusal)) => Err(refusal.into()),
            Some(reply) => Ok(reply),
        }
    }
}

fn expect_nodes(reply: SupervisorReply) -> Result<Vec<NodeStatus>, SupervisorError> {
    match reply {
        SupervisorReply::Nodes(nodes) => Ok(nodes),
        _ => Err(SupervisorError::UnexpectedReply),
    }
}

fn connection_error(error: io::Error) -> SupervisorError {
    match error.kind() {
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => SupervisorError::Vanished,
        ErrorKind::WouldBlock => SupervisorError::NoAnswer(ErrorKind::TimedOut.into()),
        _ => SupervisorError::NoAnswer(error),
    }
}
