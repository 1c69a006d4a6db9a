//! Open MPI's control traffic on Unix sockets.
//!
//! A daemon's TCP listener, for other daemons or for PMIx clients, becomes the socket `ports/PORT` in the job's private
//! directory. A connection to another node's daemon goes to the agent's socket `channel`, headed by the four bytes of
//! the address and the two of the port. No daemon listens on TCP or connects over it.

use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use libc::{sockaddr, sockaddr_in, socklen_t};

use crate::node::{self, Node};
use crate::{fail, next};

const ADDRESS_LENGTH: socklen_t = size_of::<sockaddr_in>() as socklen_t;

pub(crate) fn socket_address(ip: Ipv4Addr, port: u16) -> sockaddr {
    let mut bytes = [0; 14];
    bytes[..2].copy_from_slice(&port.to_be_bytes());
    bytes[2..6].copy_from_slice(&ip.octets());
    sockaddr { sa_family: libc::AF_INET as _, sa_data: bytes.map(|byte| byte as _) }
}

/// # Safety
/// `address` is null or has `length` readable bytes.
unsafe fn ipv4(address: *const sockaddr, length: socklen_t) -> Option<SocketAddrV4> {
    // SAFETY: by the contract, once the length is checked.
    let address = (!address.is_null() && length >= ADDRESS_LENGTH)
        .then(|| unsafe { address.cast::<sockaddr_in>().read_unaligned() })?;
    (c_int::from(address.sin_family) == libc::AF_INET)
        .then(|| SocketAddrV4::new(u32::from_be(address.sin_addr.s_addr).into(), u16::from_be(address.sin_port)))
}

fn option(fd: c_int, name: c_int) -> Option<c_int> {
    let (mut value, mut length) = (0, size_of::<c_int>() as socklen_t);
    // SAFETY: the value has the stated length.
    (unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, name, (&raw mut value).cast(), &mut length) } == 0)
        .then_some(value)
}

fn is_tcp(fd: c_int) -> bool {
    matches!(option(fd, libc::SO_DOMAIN), Some(libc::AF_INET | libc::AF_INET6))
        && option(fd, libc::SO_TYPE) == Some(libc::SOCK_STREAM)
}

fn status(result: io::Result<()>) -> c_int {
    result.map_or_else(|error| fail(error.raw_os_error().unwrap_or(libc::EINVAL)), |()| 0)
}

/// Puts `socket` in the place of `fd`, with the flags that `fd` had.
fn replace(fd: c_int, socket: OwnedFd) -> io::Result<()> {
    // SAFETY: these calls take no pointers, and the caller gave up the old socket.
    let replaced = unsafe {
        let close_on_exec = if libc::fcntl(fd, libc::F_GETFD) & libc::FD_CLOEXEC == 0 { 0 } else { libc::O_CLOEXEC };
        libc::fcntl(socket.as_raw_fd(), libc::F_SETFL, libc::fcntl(fd, libc::F_GETFL));
        libc::dup3(socket.as_raw_fd(), fd, close_on_exec)
    };
    if replaced < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// To a daemon, the node has no IPv6.
#[unsafe(no_mangle)]
unsafe extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    if domain == libc::AF_INET6 && node::daemon().is_some() {
        return fail(libc::EAFNOSUPPORT);
    }
    // SAFETY: the type is socket's.
    unsafe { next!(socket: fn(c_int, c_int, c_int) -> c_int)(domain, kind, protocol) }
}

/// The kernel still picks a daemon's port, so that it cannot be one on which a rank expects something else.
#[unsafe(no_mangle)]
unsafe extern "C" fn bind(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    // SAFETY: the arguments and the type are bind's.
    unsafe {
        let bind = next!(bind: fn(c_int, *const sockaddr, socklen_t) -> c_int);
        if node::daemon().is_none() || !is_tcp(fd) {
            return bind(fd, address, length);
        }
        match ipv4(address, length) {
            Some(_) => bind(fd, &socket_address(Ipv4Addr::LOCALHOST, 0), ADDRESS_LENGTH),
            None => fail(libc::EAFNOSUPPORT),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn listen(fd: c_int, backlog: c_int) -> c_int {
    match node::daemon().filter(|_| is_tcp(fd)) {
        Some(node) => status(listen_privately(node, fd)),
        // SAFETY: the type is listen's.
        None => unsafe { next!(listen: fn(c_int, c_int) -> c_int)(fd, backlog) },
    }
}

fn listen_privately(node: &Node, fd: c_int) -> io::Result<()> {
    // SAFETY: `fd` is an open socket, and it is never closed through this handle.
    let tcp = std::mem::ManuallyDrop::new(unsafe { std::net::TcpListener::from_raw_fd(fd) });
    let path = node.port_path(tcp.local_addr()?.port());
    // A copy that is bound but never listens keeps the port from other programs while this process lives.
    std::mem::forget(tcp.try_clone()?);
    let _ = std::fs::remove_file(&path);
    replace(fd, UnixListener::bind(path)?.into())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn connect(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    if let Some(node) = node::get().filter(|_| is_tcp(fd)) {
        // SAFETY: connect's address has the stated length.
        match connect_privately(node, unsafe { ipv4(address, length) }) {
            Ok(stream) => return status(replace(fd, stream.into())),
            Err(_) if node.is_daemon => return fail(libc::ECONNREFUSED),
            Err(_) => {}
        }
    }
    // SAFETY: the arguments and the type are connect's.
    unsafe { next!(connect: fn(c_int, *const sockaddr, socklen_t) -> c_int)(fd, address, length) }
}

fn connect_privately(node: &Node, to: Option<SocketAddrV4>) -> io::Result<UnixStream> {
    match to {
        Some(to) if to.ip().is_loopback() || Some(*to.ip()) == node.address => {
            UnixStream::connect(node.port_path(to.port()))
        }
        Some(to) if node.is_daemon => {
            let mut stream = UnixStream::connect(node.directory.join("channel"))?;
            stream.write_all(&[&to.ip().octets()[..], &to.port().to_be_bytes()].concat())?;
            Ok(stream)
        }
        _ => Err(io::ErrorKind::ConnectionRefused.into()),
    }
}

/// Daemons refuse a peer without an IP address and an unprivileged port.
#[unsafe(no_mangle)]
unsafe extern "C" fn accept(fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int {
    // SAFETY: the arguments and the type are accept's, and the address is written only if it has room.
    unsafe {
        let has_room = !address.is_null() && !length.is_null() && *length >= ADDRESS_LENGTH;
        let accepted = next!(accept: fn(c_int, *mut sockaddr, *mut socklen_t) -> c_int)(fd, address, length);
        if accepted >= 0 && has_room && node::daemon().is_some() {
            address.write_unaligned(socket_address(Ipv4Addr::LOCALHOST, u16::MAX));
            *length = ADDRESS_LENGTH;
        }
        accepted
    }
}

/// TCP's options mean nothing on the sockets that took its place.
#[unsafe(no_mangle)]
unsafe extern "C" fn setsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: socklen_t,
) -> c_int {
    if level == libc::IPPROTO_TCP && node::daemon().is_some() && option(fd, libc::SO_DOMAIN) == Some(libc::AF_UNIX) {
        return 0;
    }
    // SAFETY: the arguments and the type are setsockopt's.
    unsafe {
        next!(setsockopt: fn(c_int, c_int, c_int, *const c_void, socklen_t) -> c_int)(fd, level, name, value, length)
    }
}
