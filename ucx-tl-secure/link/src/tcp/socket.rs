//! Blank sockets, and what the kernel tells about one.

use crate::Settings;
use socket2::{Domain, Socket, Type};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct SocketOptions {
    /// Gives a blank, non-blocking TCP socket of an address's family.
    pub source: fn(SocketAddr) -> io::Result<OwnedFd>,
    /// The kernel's buffer sizes, in bytes. `None` lets it choose.
    pub send_buffer: Option<usize>,
    pub receive_buffer: Option<usize>,
    /// The link's [`Settings::timeout`], before which the kernel must not give up.
    pub patience: Duration,
}

impl Default for SocketOptions {
    fn default() -> Self {
        let source = |address| Ok(Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?.into());
        Self { source, send_buffer: None, receive_buffer: None, patience: Settings::default().timeout }
    }
}

pub(super) fn new_socket(address: SocketAddr, options: SocketOptions) -> io::Result<Socket> {
    let socket = Socket::from((options.source)(address)?);
    // Also on outgoing sockets, whose port may lie in the range that a later rank wants to listen in.
    socket.set_reuse_address(true)?;
    options.send_buffer.map_or(Ok(()), |size| socket.set_send_buffer_size(size))?;
    options.receive_buffer.map_or(Ok(()), |size| socket.set_recv_buffer_size(size))?;
    Ok(socket)
}

/// The start of Linux's `struct tcp_info`. The C library's ends sooner.
#[repr(C)]
#[derive(Default)]
pub(super) struct TcpInfo {
    pub(super) state: u8,
    _ca_state: u8,
    /// Unanswered in a row: retransmissions, and probes of an idle connection or a full window.
    pub(super) retransmits: u8,
    pub(super) probes: u8,
    _timers: [u32; 3],
    pub(super) snd_mss: u32,
    _rcv_mss: u32,
    pub(super) unacked: u32,
    pub(super) sacked: u32,
    _counters: [u32; 27],
    pub(super) segs_in: u32,
    pub(super) notsent_bytes: u32,
}

pub(super) fn tcp_info(socket: &Socket) -> TcpInfo {
    const { assert!(std::mem::offset_of!(TcpInfo, segs_in) == 140) };
    let (mut info, mut length) = (TcpInfo::default(), size_of::<TcpInfo>() as libc::socklen_t);
    // SAFETY: the structure holds integers only, and the kernel writes at most `length` bytes of it.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length)
    };
    info
}
