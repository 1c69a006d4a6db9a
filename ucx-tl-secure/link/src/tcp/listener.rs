//! The listening socket.

use super::SocketOptions;
use super::stream::{new_socket, tcp_info};
use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::{Domain, Socket};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

const STALL: Duration = Duration::from_millis(500);

pub(super) struct Listener {
    shared: Arc<Shared>,
    port: u16,
}

struct Shared {
    socket: Socket,
    /// How often the owner has tried to accept.
    accepts: AtomicU64,
}

impl Listener {
    pub(super) fn bind(ports: RangeInclusive<u16>, options: SocketOptions) -> io::Result<Self> {
        let mut outcome = Err(ErrorKind::AddrInUse.into());
        for port in ports {
            outcome = listen(Ipv6Addr::UNSPECIFIED.into(), port, options).or_else(|error| match error.kind() {
                ErrorKind::AddrInUse => Err(error),
                _ => listen(Ipv4Addr::UNSPECIFIED.into(), port, options),
            });
            if !matches!(&outcome, Err(error) if error.kind() == ErrorKind::AddrInUse) {
                break;
            }
        }
        let socket = outcome?;
        let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
        let shared = Arc::new(Shared { socket, accepts: AtomicU64::new(0) });
        spawn_without_signals(Arc::downgrade(&shared))?;
        Ok(Self { shared, port })
    }

    pub(super) fn socket(&self) -> &Socket {
        &self.shared.socket
    }

    pub(super) fn port(&self) -> u16 {
        self.port
    }

    pub(super) fn accept(&self) -> io::Result<Socket> {
        self.shared.accepts.fetch_add(1, Relaxed);
        Ok(self.shared.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?.0)
    }
}

fn listen(ip: IpAddr, port: u16, options: SocketOptions) -> io::Result<Socket> {
    let address = SocketAddr::new(ip, port);
    let socket = new_socket(Domain::for_address(address), options)?;
    if ip.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    // The kernel lowers this to net.core.somaxconn.
    socket.listen(i32::MAX)?;
    Ok(socket)
}

fn spawn_without_signals(listener: Weak<Shared>) -> io::Result<()> {
    let thread = std::thread::Builder::new().name("sectcp-backlog".into()).stack_size(128 << 10);
    without_signals(|| thread.spawn(move || shed_backlog(&listener))).map(drop)
}

/// Threads that `start` makes take no signal: the program's signals are for the program's own threads.
pub fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    // SAFETY: both sets are plain memory, and this thread's mask is restored.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let started = start();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        started
    }
}

/// Hangs up on callers while the backlog is full, because the owner computes or strangers flood it.
///
/// The kernel would drop their SYNs, which they could not tell from a cut link. A hang-up tells them to keep trying.
fn shed_backlog(listener: &Weak<Shared>) {
    let patience = Timespec::try_from(4 * STALL).expect("a short time");
    let mut seen = u64::MAX;
    while let Some(shared) = listener.upgrade() {
        let full = shared.backlog_exceeds(1);
        // An owner that still accepts is left half of the backlog.
        while full
            && (shared.accepts.load(Relaxed) == seen || shared.backlog_exceeds(2))
            && rustix::event::poll(&mut [PollFd::new(&shared.socket, PollFlags::IN)], Some(&patience)) == Ok(1)
            && Arc::strong_count(&shared) > 1
            && shared.socket.accept().is_ok()
        {}
        seen = shared.accepts.load(Relaxed);
        drop(shared);
        std::thread::sleep(if full { STALL / 20 } else { STALL });
    }
}

impl Shared {
    /// Whether more callers wait than the limit divided by `divisor`.
    fn backlog_exceeds(&self, divisor: u32) -> bool {
        // For a listener, these fields are the backlog's length and its limit.
        let info = tcp_info(&self.socket);
        info.tcpi_unacked > info.tcpi_sacked / divisor
    }
}
