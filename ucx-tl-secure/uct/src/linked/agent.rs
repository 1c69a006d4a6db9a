//! The host behind the face of an agent.

use super::host::host;
use secmpi_link::wire::SigningKey;
use secmpi_proto::rank::{Grant, Report};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;

pub(crate) struct Agent;

impl Agent {
    pub(crate) fn greet(hello: &Report) -> Result<(Self, Grant, SigningKey), String> {
        host().report(hello);
        host().grant().map(|(grant, key)| (Self, grant, key)).map_err(|error| error.to_string())
    }

    pub(crate) fn report(&self, report: &Report) -> bool {
        host().report(report)
    }

    pub(crate) fn sealed_bytes(&self) -> &AtomicU64 {
        host().sealed_bytes()
    }

    pub(crate) fn blank_socket(&self, _family: u8) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
