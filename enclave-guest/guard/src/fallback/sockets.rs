//! Unix sockets that stand in for the TCP sockets of MPI's launchers.
//!
//! A daemon's listener, for other daemons or for PMIx clients, is the socket `session/port-PORT` in the job's private
//! directory. A daemon's connection to another node goes to the agent's socket `channel`, headed by the four bytes of
//! the address and the two of the port. A stand-in leads nowhere else.

use std::ffi::{c_int, c_void};
use std::io::{self, ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use libc::{sockaddr, sockaddr_in, sockaddr_storage, socklen_t};

use crate::agent;
use crate::next::{fail, next};
use crate::node::{self, Node};

const FREE_PORTS: std::ops::Range<u16> = 49152..u16::MAX;
const ADDRESS_LENGTH: socklen_t = size_of::<sockaddr_in>() as socklen_t;

pub(super) fn socket_address(ip: Ipv4Addr, port: u16) -> sockaddr {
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

/// The node and the address, if a stand-in is being given an Internet address.
///
/// # Safety
/// As for [`ipv4`].
unsafe fn stand_in(fd: c_int, address: *const sockaddr, length: socklen_t) -> Option<(&'static Node, SocketAddrV4)> {
    let node = node::without_network()?;
    // SAFETY: by the contract.
    let address = unsafe { ipv4(address, length) }?;
    (option(fd, libc::SO_DOMAIN) == Some(libc::AF_UNIX)).then_some((node, address))
}

/// Makes the socket that a process gets when it asks for an Internet socket.
pub(crate) fn make_stand_in(node: &Node, domain: c_int, kind: c_int) -> c_int {
    if domain == libc::AF_INET6 {
        // Open MPI's daemons complain of any other error. Other programs get the one that the kernel would give.
        return fail(if node.is_daemon { libc::EAFNOSUPPORT } else { libc::EACCES });
    }
    // SAFETY: the type is socket's, and it takes no pointer.
    unsafe { next!(socket: fn(c_int, c_int, c_int) -> c_int)(libc::AF_UNIX, kind, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bind(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    // SAFETY: the arguments and the type are bind's.
    unsafe {
        match stand_in(fd, address, length) {
            Some((node, _)) if node.is_daemon => status(listen_privately(node, fd)),
            Some(_) => fail(libc::EACCES),
            None => next!(bind: fn(c_int, *const sockaddr, socklen_t) -> c_int)(fd, address, length),
        }
    }
}

/// Takes the first port on which nothing listens.
fn listen_privately(node: &Node, fd: c_int) -> io::Result<()> {
    for path in FREE_PORTS.map(|port| node.port_path(port)) {
        match UnixListener::bind(&path) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            listener => return replace(fd, listener?.into()),
        }
    }
    Err(io::Error::from_raw_os_error(libc::EADDRINUSE))
}

/// # Safety
/// The arguments are those of a call that returns a socket's address.
unsafe fn answer(address: *mut sockaddr, length: *mut socklen_t, room: socklen_t, port: u16) {
    if room >= ADDRESS_LENGTH {
        // SAFETY: by the contract, and there is room.
        unsafe {
            address.write_unaligned(socket_address(Ipv4Addr::LOCALHOST, port));
            *length = ADDRESS_LENGTH;
        }
    }
}

/// The port that a daemon's listener stands in for.
fn port_of(fd: c_int) -> Option<u16> {
    let node = node::without_network().filter(|node| node.is_daemon)?;
    // SAFETY: zeros are a valid address, the buffer has the stated length, and the type is getsockname's.
    let name = unsafe {
        let (mut name, mut length) =
            (std::mem::zeroed::<sockaddr_storage>(), size_of::<sockaddr_storage>() as socklen_t);
        next!(getsockname: fn(c_int, *mut sockaddr_storage, *mut socklen_t) -> c_int)(fd, &mut name, &mut length);
        (&raw const name).cast::<libc::sockaddr_un>().read().sun_path.map(|byte| byte as u8)
    };
    let path = std::ffi::CStr::from_bytes_until_nul(&name).ok()?.to_str().ok()?;
    path.strip_prefix(node.directory.to_str()?)?.strip_prefix("/session/port-")?.parse().ok()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getsockname(fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int {
    // SAFETY: the arguments and the type are getsockname's.
    unsafe {
        let Some(port) = port_of(fd) else {
            return next!(getsockname: fn(c_int, *mut sockaddr, *mut socklen_t) -> c_int)(fd, address, length);
        };
        answer(address, length, length.as_ref().copied().unwrap_or(0), port);
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn connect(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    // SAFETY: the arguments and the type are connect's.
    unsafe {
        match stand_in(fd, address, length) {
            Some((node, to)) => status(connect_privately(node, to).and_then(|stream| replace(fd, stream.into()))),
            None => next!(connect: fn(c_int, *const sockaddr, socklen_t) -> c_int)(fd, address, length),
        }
    }
}

fn connect_privately(node: &Node, to: SocketAddrV4) -> io::Result<UnixStream> {
    if to.ip().is_loopback() || Some(*to.ip()) == node.address {
        return UnixStream::connect(node.port_path(to.port()))
            .map_err(|_| io::Error::from_raw_os_error(libc::ECONNREFUSED));
    }
    if !node.is_daemon {
        agent::tell(node, format_args!("blocked {to}"));
        return Err(io::Error::from_raw_os_error(libc::EACCES));
    }
    let mut stream = UnixStream::connect(node.directory.join("channel"))?;
    stream.write_all(&[&to.ip().octets()[..], &to.port().to_be_bytes()].concat())?;
    Ok(stream)
}

/// Daemons refuse a peer without an IP address and an unprivileged port.
#[unsafe(no_mangle)]
unsafe extern "C" fn accept(fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int {
    // SAFETY: the arguments and the type are accept's.
    unsafe {
        let room = length.as_ref().copied().filter(|_| !address.is_null()).unwrap_or(0);
        let accepted = next!(accept: fn(c_int, *mut sockaddr, *mut socklen_t) -> c_int)(fd, address, length);
        if accepted >= 0 && port_of(fd).is_some() {
            answer(address, length, room, u16::MAX);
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
    if level == libc::IPPROTO_TCP
        && node::without_network().is_some()
        && option(fd, libc::SO_DOMAIN) == Some(libc::AF_UNIX)
    {
        return 0;
    }
    // SAFETY: the arguments and the type are setsockopt's.
    unsafe {
        next!(setsockopt: fn(c_int, c_int, c_int, *const c_void, socklen_t) -> c_int)(fd, level, name, value, length)
    }
}
