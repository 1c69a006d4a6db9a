//! Keeps connections through an outage, and has them go on soon after it. TCP itself sees to it that no byte is lost.
//!
//! No fixed options would do. `TCP_USER_TIMEOUT` also ends a connection whose peer computes with a full window, and
//! a short `TCP_RTO_MAX_MS` uses up the 15 probes that Linux allows for data that it cannot send. So a thread looks at
//! each connection, and sets both only while they help.

use super::socket::tcp_info;
use socket2::{Socket, TcpKeepalive};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

/// One end or the other probes a quiet connection, so a machine that is there is heard every 10 s.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(10)).with_interval(Duration::from_secs(5)).with_retries(127);
/// How much longer than its outage a connection may be silent: a probe's time before it, and one after.
const SLACK: Duration = Duration::from_secs(18);
/// From Linux 6.15 on, this option bounds the pause between retransmissions.
const TCP_RTO_MAX_MS: libc::c_int = 44;
const SHORT_PAUSE: Duration = Duration::from_secs(2);
const USUAL_PAUSE: Duration = Duration::from_secs(120);

/// A cheap clock. rustix's own way to it crashes under Valgrind.
#[inline]
pub(super) fn seconds() -> u32 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: this writes one timespec.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    time.tv_sec as u32
}

pub(super) struct Connection {
    pub(super) socket: Arc<Socket>,
    /// For how many seconds no segment had arrived, at the last look.
    silence: AtomicU32,
}

impl Connection {
    pub(super) fn is_silent_for(&self, time: Duration) -> bool {
        let silence = Duration::from_secs(self.silence.load(Relaxed).into());
        // Where pauses keep doubling, an outage's end may go unseen for as long as it has lasted.
        let unseen = || if has_pause_limit(&self.socket) { Duration::ZERO } else { time.min(USUAL_PAUSE) };
        silence >= time + SLACK && silence >= time + SLACK + unseen()
    }
}

impl Drop for Connection {
    /// What remains in the kernel must not outlast the usual limits.
    fn drop(&mut self) {
        let _ = self.socket.set_tcp_user_timeout(None);
    }
}

/// Watches the connections of one interface for outages.
pub(super) struct OutageMonitor {
    patience: Duration,
    connections: Mutex<Vec<Monitored>>,
}

struct Monitored {
    connection: Weak<Connection>,
    segments_received: u32,
    /// When that count last changed, by [`seconds`].
    last_heard: u32,
    retries: RetryMode,
}

/// How the kernel is told to retry on a connection. The default leaves it its usual behaviour.
#[derive(Clone, Copy, Default, PartialEq)]
struct RetryMode {
    /// It keeps trying for as long as the job's patience lasts.
    is_persistent: bool,
    /// It retransmits every two seconds, so that the end of the outage is noticed soon.
    is_frequent: bool,
}

impl OutageMonitor {
    pub(super) fn new(patience: Duration) -> Self {
        Self { patience, connections: Mutex::default() }
    }

    pub(super) fn add(&self, socket: Socket) -> io::Result<Arc<Connection>> {
        socket.set_tcp_keepalive(&KEEPALIVE)?;
        let connection = Arc::new(Connection { socket: Arc::new(socket), silence: AtomicU32::new(0) });
        let monitored = Monitored {
            connection: Arc::downgrade(&connection),
            segments_received: 0,
            last_heard: seconds(),
            retries: RetryMode::default(),
        };
        self.connections.lock().unwrap_or_else(PoisonError::into_inner).push(monitored);
        Ok(connection)
    }

    pub(super) fn check_connections(&self) {
        let mut connections = self.connections.lock().unwrap_or_else(PoisonError::into_inner);
        connections.retain_mut(|monitored| monitored.check(self.patience).is_some());
    }
}

impl Monitored {
    /// `None` once the connection is closed. An option that the kernel refuses leaves its usual behaviour.
    fn check(&mut self, patience: Duration) -> Option<()> {
        let connection = self.connection.upgrade()?;
        let (socket, now, info) = (&connection.socket, seconds(), tcp_info(&connection.socket));
        if info.segs_in != self.segments_received {
            self.segments_received = info.segs_in;
            self.last_heard = now;
        }
        connection.silence.store(now - self.last_heard, Relaxed);

        let is_retransmitting = info.retransmits > 1;
        let misses_keepalives = info.probes > 1 && info.notsent_bytes == 0;
        let wanted =
            RetryMode { is_persistent: is_retransmitting || misses_keepalives, is_frequent: is_retransmitting };
        if wanted != self.retries {
            self.retries = wanted;
            let limit = (patience + 3 * USUAL_PAUSE).min(Duration::from_millis(i32::MAX as u64));
            let _ = socket.set_tcp_user_timeout(wanted.is_persistent.then_some(limit));
            limit_pause(socket, if wanted.is_frequent { SHORT_PAUSE } else { USUAL_PAUSE });
        }
        if info.probes > 0 && info.notsent_bytes > 0 {
            // Setting this again sends what had no route, and costs no probe.
            let _ = socket.set_tcp_nodelay(true);
        }
        Some(())
    }
}

fn limit_pause(socket: &Socket, pause: Duration) {
    let value = pause.as_millis() as libc::c_int;
    // SAFETY: the option is one int.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, (&raw const value).cast(), 4) };
}

fn has_pause_limit(socket: &Socket) -> bool {
    let mut value: libc::c_int = 0;
    // SAFETY: the option is one int.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, (&raw mut value).cast(), &mut 4) == 0
    }
}
