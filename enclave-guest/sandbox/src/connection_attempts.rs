//! Seeing the TCP connections that a job attempts to its own node's addresses, which never reach the TUN.

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;

use libc::{BPF_B, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};
use tokio::net::UdpSocket;

/// The longest IP header, and TCP's ports.
const ENOUGH: usize = 64;
const TCP_FLAGS: u32 = 13;
const SYN: u32 = 2;

/// Init makes this: a raw socket that gets a copy of each SYN.
pub(crate) fn open() -> io::Result<OwnedFd> {
    let step = |operation: u32, otherwise_skip, k| SockFilter::new(operation as u16, 0, otherwise_skip, k);
    let socket = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::TCP))?;
    socket.attach_filter(&[
        step(BPF_LDX | BPF_B | BPF_MSH, 0, 0),
        step(BPF_LD | BPF_B | BPF_IND, 0, TCP_FLAGS),
        // Whatever the two bits for congestion say.
        step(libc::BPF_ALU | libc::BPF_AND, 0, 0x3f),
        step(BPF_JMP | BPF_JEQ, 1, SYN),
        step(BPF_RET, 0, ENOUGH as u32),
        step(BPF_RET, 0, 0),
    ])?;
    Ok(socket.into())
}

pub struct ConnectionAttempts(pub(crate) UdpSocket);

impl ConnectionAttempts {
    /// Where the next attempt goes.
    pub async fn next(&self) -> io::Result<SocketAddrV4> {
        let mut packet = [0; ENOUGH];
        self.0.recv(&mut packet).await?;
        let (tcp, address) = (usize::from(packet[0] & 0xf) * 4, [packet[16], packet[17], packet[18], packet[19]]);
        Ok(SocketAddrV4::new(address.into(), u16::from_be_bytes([packet[tcp + 2], packet[tcp + 3]])))
    }
}
