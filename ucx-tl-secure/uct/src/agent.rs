//! This rank's two connections to its node's agent.

use secmpi_link::wire::SigningKey;
use secmpi_proto::frame;
use secmpi_proto::rank::{self, Grant, Report, SharedCounter};
use std::error::Error;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use zeroize::Zeroizing;

const GRANT_TIME: Duration = Duration::from_secs(60);
const REPORT_TIME: Duration = Duration::from_secs(2);

pub(crate) struct Agent {
    reports: Mutex<UnixStream>,
    sockets: Mutex<UnixStream>,
    sealed_bytes: SharedCounter,
}

impl Agent {
    pub(crate) fn greet(hello: &Report) -> Result<(Self, Grant, SigningKey), String> {
        let path = std::env::var_os(rank::SOCKET_VARIABLE).ok_or(
            "this process is not part of a secmpi job, so it has no roster of peers; start it with `secmpi run`, or \
             inside `secmpi shell`",
        )?;
        Self::at(path.as_ref(), hello)
            .map_err(|error| format!("no roster from the agent at {}: {error}", path.display()))
    }

    fn at(path: &Path, hello: &Report) -> Result<(Self, Grant, SigningKey), Box<dyn Error>> {
        // Before any transport of UCX opens an interface.
        secmpi_link::tcp::raise_file_limit();
        let mut agent = UnixStream::connect(path)?;
        agent.set_read_timeout(Some(GRANT_TIME))?;
        agent.set_write_timeout(Some(REPORT_TIME))?;
        agent.write_all(&frame::encode(hello))?;
        let (grant, mut seed) = (frame::read(&mut agent, rank::MAX_GRANT)?, Zeroizing::new([0; 32]));
        agent.read_exact(&mut seed[..])?;
        let sealed_bytes = SharedCounter::receive(agent.as_fd())?;
        let sockets = UnixStream::connect(path.with_file_name(rank::SOCKETS))?.into();
        Ok((Self { reports: agent.into(), sockets, sealed_bytes }, grant, SigningKey::from_seed(&seed)?))
    }

    pub(crate) fn report(&self, report: &Report) -> bool {
        self.reports.lock().unwrap_or_else(PoisonError::into_inner).write_all(&frame::encode(report)).is_ok()
    }

    pub(crate) fn sealed_bytes(&self) -> &AtomicU64 {
        self.sealed_bytes.value()
    }

    pub(crate) fn blank_socket(&self, family: u8) -> io::Result<OwnedFd> {
        rank::ask_for_socket(self.sockets.lock().unwrap_or_else(PoisonError::into_inner).as_fd(), family)
    }
}
