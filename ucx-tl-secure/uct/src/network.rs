//! The network of an interface on Linux: TCP, or in a job with `--fabric` the node's carrier.
//!
//! On the fabric a node goes by its address on the private network, which then appears only in messages.

use crate::job::Job;
use secmpi_fabric::layout::Address;
use secmpi_fabric::{Fabric, FabricStream};
use secmpi_link::tcp::{Tcp, TcpStream};
use secmpi_link::wire::handshake::Interface;
use secmpi_link::{Network, Stream, Token};
use secmpi_proto::routes::node_of_private_address;
use secmpi_proto::{fabric, rank};
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

pub(crate) enum AnyNetwork {
    Tcp(Tcp),
    Fabric(Fabric),
}

pub(crate) enum AnyStream {
    Tcp(TcpStream),
    Fabric(FabricStream),
}

/// Evaluates one expression for whichever variant `$value` is.
macro_rules! on_either {
    ($value:expr, $inner:ident => $action:expr) => {
        match $value {
            Self::Tcp($inner) => $action,
            Self::Fabric($inner) => $action,
        }
    };
}

impl AnyNetwork {
    /// Opens a port of the node's carrier. If the carrier ever lies about the port's rings, the job ends.
    pub(crate) fn attach(job: &'static Job, interface: &Interface) -> Result<Self, String> {
        let who = job.credentials.describe(interface);
        let accusation = format!("{who} cannot trust its node's carrier");
        let on_violation = move |violation| job.end(format!("{accusation}: in their shared rings, {violation}"));
        let agent = PathBuf::from(std::env::var_os(rank::SOCKET_VARIABLE).unwrap_or_default());
        let socket = UnixStream::connect(agent.with_file_name(fabric::SOCKET));
        match socket.and_then(|socket| Fabric::attach(socket, on_violation)) {
            Ok(fabric) => Ok(Self::Fabric(fabric)),
            Err(error) => Err(format!("{who} gets no port from its node's carrier: {error}")),
        }
    }

    pub(crate) fn port(&self) -> u16 {
        on_either!(self, network => network.port())
    }

    /// Makes this network's descriptor readable after `time` at the latest.
    pub(crate) fn wake_after(&self, time: Duration) -> io::Result<()> {
        on_either!(self, network => network.wake_after(time))
    }

    /// A link that closes polls no more, but must still drop what its peers send. TCP's streams need no poll for that.
    pub(crate) fn serve_closing_streams(&mut self) {
        if let Self::Fabric(fabric) = self {
            fabric.ready(&mut Vec::new());
        }
    }
}

impl AsFd for AnyNetwork {
    fn as_fd(&self) -> BorrowedFd<'_> {
        on_either!(self, network => network.as_fd())
    }
}

impl Network for AnyNetwork {
    type Stream = AnyStream;
    type Address = SocketAddr;

    fn dial(&mut self, address: &SocketAddr) -> io::Result<AnyStream> {
        match self {
            Self::Tcp(tcp) => tcp.dial(address).map(AnyStream::Tcp),
            Self::Fabric(fabric) => {
                let node = node_of_private_address(address.ip()).ok_or(ErrorKind::HostUnreachable)?;
                fabric.dial(&Address { node, port: address.port() }).map(AnyStream::Fabric)
            }
        }
    }

    fn accept(&mut self) -> io::Result<AnyStream> {
        match self {
            Self::Tcp(tcp) => tcp.accept().map(AnyStream::Tcp),
            Self::Fabric(fabric) => fabric.accept().map(AnyStream::Fabric),
        }
    }

    fn watch(&mut self, stream: &AnyStream, token: Token, write: bool) -> io::Result<()> {
        match (self, stream) {
            (Self::Tcp(tcp), AnyStream::Tcp(stream)) => tcp.watch(stream, token, write),
            (Self::Fabric(fabric), AnyStream::Fabric(stream)) => fabric.watch(stream, token, write),
            _ => unreachable!("a stream stays with the network that made it"),
        }
    }

    #[inline]
    fn ready(&mut self, tokens: &mut Vec<Token>) {
        on_either!(self, network => network.ready(tokens))
    }

    #[inline]
    fn now(&self) -> Duration {
        on_either!(self, network => network.now())
    }

    fn keep_spare(&mut self) -> io::Result<()> {
        on_either!(self, network => network.keep_spare())
    }
}

impl Stream for AnyStream {
    fn segment(&self) -> usize {
        on_either!(self, stream => stream.segment())
    }

    fn defer(&mut self, bytes: &[u8]) -> bool {
        on_either!(self, stream => stream.defer(bytes))
    }

    fn recall(&mut self) -> usize {
        on_either!(self, stream => stream.recall())
    }

    fn is_drained(&self) -> bool {
        on_either!(self, stream => stream.is_drained())
    }

    fn is_unanswered(&self) -> bool {
        on_either!(self, stream => stream.is_unanswered())
    }

    fn is_silent_for(&self, time: Duration) -> bool {
        on_either!(self, stream => stream.is_silent_for(time))
    }
}

impl Read for AnyStream {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        on_either!(self, stream => stream.read(buffer))
    }
}

impl Write for AnyStream {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        on_either!(self, stream => stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        on_either!(self, stream => stream.flush())
    }
}
