//! The listening socket, and the thread that looks after it and the connections while the rank is away.

use super::outage::OutageMonitor;
use super::socket::{SocketOptions, new_socket, tcp_info};
use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::Socket;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

const STALL: Duration = Duration::from_millis(500);

pub(super) struct Listener {
    listening: Arc<ListeningSocket>,
    port: u16,
}

struct ListeningSocket {
    socket: Socket,
    /// How often the owner has tried to accept.
    accepts: AtomicU64,
}

impl Listener {
    pub(super) fn bind(
        ports: RangeInclusive<u16>,
        options: SocketOptions,
        monitor: Arc<OutageMonitor>,
    ) -> io::Result<Self> {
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
        let listening = Arc::new(ListeningSocket { socket, accepts: AtomicU64::new(0) });
        let (listener, thread) = (Arc::downgrade(&listening), std::thread::Builder::new().name("sectcp-watch".into()));
        without_signals(|| thread.stack_size(128 << 10).spawn(move || watch(&listener, &monitor)))?;
        Ok(Self { listening, port })
    }

    pub(super) fn socket(&self) -> &Socket {
        &self.listening.socket
    }

    pub(super) fn port(&self) -> u16 {
        self.port
    }

    pub(super) fn accept(&self) -> io::Result<Socket> {
        self.listening.accepts.fetch_add(1, Relaxed);
        Ok(self.listening.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?.0)
    }
}

fn listen(ip: IpAddr, port: u16, options: SocketOptions) -> io::Result<Socket> {
    let address = SocketAddr::new(ip, port);
    let socket = new_socket(address, options)?;
    if ip.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    // The kernel lowers this to net.core.somaxconn.
    socket.listen(i32::MAX)?;
    Ok(socket)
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

/// Runs the checks of `monitor`, and hangs up on callers while the backlog is full, because the owner computes or
/// strangers flood it.
///
/// The kernel would drop their SYNs, which they could not tell from a cut link. A hang-up tells them to keep trying.
fn watch(listener: &Weak<ListeningSocket>, monitor: &OutageMonitor) {
    let patience = Timespec::try_from(4 * STALL).expect("a short time");
    let (mut seen, mut last_round) = (u64::MAX, Instant::now());
    while let Some(listening) = listener.upgrade() {
        let full = listening.backlog_exceeds(1);
        // An owner that still accepts is left half of the backlog.
        while full
            && (listening.accepts.load(Relaxed) == seen || listening.backlog_exceeds(2))
            && rustix::event::poll(&mut [PollFd::new(&listening.socket, PollFlags::IN)], Some(&patience)) == Ok(1)
            && Arc::strong_count(&listening) > 1
            && listening.socket.accept().is_ok()
        {}
        seen = listening.accepts.load(Relaxed);
        drop(listening);
        if last_round.elapsed() >= 2 * STALL {
            last_round = Instant::now();
            monitor.check_connections();
        }
        std::thread::sleep(if full { STALL / 20 } else { STALL });
    }
}

impl ListeningSocket {
    /// Whether more callers wait than the limit divided by `divisor`.
    fn backlog_exceeds(&self, divisor: u32) -> bool {
        // For a listener, these fields are the backlog's length and its limit.
        let info = tcp_info(&self.socket);
        info.unacked > info.sacked / divisor
    }
}
