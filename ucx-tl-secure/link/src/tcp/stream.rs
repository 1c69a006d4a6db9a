//! One TCP connection.

use super::SocketOptions;
use crate::Stream;
use rustix::net::{RecvFlags, SendFlags};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

/// An idle connection to a machine that is gone fails after 10 + 5 x 3 seconds.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(10)).with_interval(Duration::from_secs(3)).with_retries(5);

/// The most payload in one buffer of segmentation offload: 64 KiB less the room that Linux keeps for headers.
const MAX_OFFLOAD: usize = 65536 - 321;

pub struct TcpStream(Socket);

impl TcpStream {
    pub(super) fn dial(address: SocketAddr, options: SocketOptions) -> io::Result<Self> {
        let socket = new_socket(Domain::for_address(address), options)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Self::accepted(socket),
        }
    }

    pub(super) fn accepted(socket: Socket) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&KEEPALIVE)?;
        Ok(Self(socket))
    }
}

pub(super) fn new_socket(domain: Domain, options: SocketOptions) -> io::Result<Socket> {
    let socket = Socket::new(domain, Type::STREAM.nonblocking(), None)?;
    // Also on outgoing sockets, whose port may lie in the range that a later rank wants to listen in.
    socket.set_reuse_address(true)?;
    options.send_buffer.map_or(Ok(()), |size| socket.set_send_buffer_size(size))?;
    options.receive_buffer.map_or(Ok(()), |size| socket.set_recv_buffer_size(size))?;
    Ok(socket)
}

pub(super) fn tcp_info(socket: &Socket) -> libc::tcp_info {
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the structure holds integers only, and the kernel writes at most `length` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length);
        info
    }
}

impl Read for TcpStream {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::net::recv(&self.0, buffer, RecvFlags::empty())?.0)
    }
}

impl Write for TcpStream {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(&self.0, bytes, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for TcpStream {
    fn segment(&self) -> usize {
        let mss = (tcp_info(&self.0).tcpi_snd_mss as usize).clamp(1, MAX_OFFLOAD);
        MAX_OFFLOAD / mss * mss
    }

    fn is_drained(&self) -> bool {
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: this request writes one int.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
        unacknowledged == 0
    }

    // TCP_USER_TIMEOUT would be simpler, but it also ends a connection whose peer computes with a full window.
    fn is_silent_for(&self, time: Duration) -> bool {
        let info = tcp_info(&self.0);
        (info.tcpi_retransmits > 2 || info.tcpi_probes > 2) && u128::from(info.tcpi_last_ack_recv) >= time.as_millis()
    }
}

impl AsFd for TcpStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
