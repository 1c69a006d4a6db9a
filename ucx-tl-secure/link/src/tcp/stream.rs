//! One TCP connection.

use super::deferred::DeferredSend;
use super::outage::{Connection, OutageMonitor, seconds};
use super::socket::{SocketOptions, new_socket, tcp_info};
use crate::Stream;
use rustix::net::{RecvFlags, SendFlags};
use socket2::Socket;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

/// The most payload in one buffer of segmentation offload: 64 KiB less the room that Linux keeps for headers.
const MAX_OFFLOAD: usize = 65536 - 321;
/// The state of a connection that the kernel has ended.
const TCP_CLOSE: u8 = 7;

pub struct TcpStream {
    connection: Arc<Connection>,
    /// The second in which the connection was last found fit to write to.
    checked: u32,
    deferred: Arc<DeferredSend>,
}

impl TcpStream {
    pub(super) fn dial(address: SocketAddr, options: SocketOptions, monitor: &OutageMonitor) -> io::Result<Self> {
        let socket = new_socket(address, options)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Self::new(socket, monitor),
        }
    }

    pub(super) fn new(socket: Socket, monitor: &OutageMonitor) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        let connection = monitor.add(socket)?;
        Ok(Self { deferred: DeferredSend::new(connection.socket.clone()), connection, checked: seconds() })
    }

    #[inline]
    fn socket(&self) -> &Socket {
        &self.connection.socket
    }
}

impl Read for TcpStream {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::net::recv(self.socket(), buffer, RecvFlags::empty())?.0)
    }
}

impl Write for TcpStream {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let now = seconds();
        if now != self.checked {
            // Linux counts unanswered keepalives against data for which it has no route, and would give up at once.
            let info = tcp_info(self.socket());
            if info.probes > 1 && info.state != TCP_CLOSE {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            self.checked = now;
        }
        Ok(rustix::net::send(self.socket(), bytes, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for TcpStream {
    fn segment(&self) -> usize {
        let mss = (tcp_info(self.socket()).snd_mss as usize).clamp(1, MAX_OFFLOAD);
        MAX_OFFLOAD / mss * mss
    }

    fn defer(&mut self, bytes: &[u8]) -> bool {
        seconds() == self.checked && self.deferred.add(bytes)
    }

    fn recall(&mut self) -> usize {
        self.deferred.recall()
    }

    fn is_drained(&self) -> bool {
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: this request writes one int.
        unsafe { libc::ioctl(self.socket().as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
        unacknowledged == 0
    }

    fn is_unanswered(&self) -> bool {
        let info = tcp_info(self.socket());
        info.state != TCP_CLOSE && (info.retransmits > 0 || info.probes > 0)
    }

    fn is_silent_for(&self, time: Duration) -> bool {
        self.connection.is_silent_for(time)
    }
}

impl AsFd for TcpStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket().as_fd()
    }
}
