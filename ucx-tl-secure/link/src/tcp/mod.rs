//! The [`Network`] of Linux: TCP sockets under one epoll descriptor.

mod deferred;
mod listener;
mod outage;
mod socket;
mod stream;

pub use listener::without_signals;
pub use socket::SocketOptions;
pub use stream::TcpStream;

use crate::{Network, Token};
use listener::Listener;
use outage::OutageMonitor;
use rustix::event::{Timespec, epoll};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

const TIMER: u64 = u64::MAX - 1;
/// While one peer does all the talking, this many polls in a row, within this time, read its socket without asking
/// epoll first. That saves a system call between a message's arrival and its handler.
const DIRECT_POLLS: u32 = 15;
const DIRECT_TIME: Duration = Duration::from_micros(20);
const NO_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

pub struct Tcp {
    listener: Listener,
    monitor: Arc<OutageMonitor>,
    epoll: OwnedFd,
    /// Wakes an owner that sleeps on the epoll descriptor.
    timer: OwnedFd,
    /// Given up when descriptors run out, so that a caller can still be heard, and the shortage reported.
    spare: Option<File>,
    options: SocketOptions,
    started: Instant,
    /// The last token that epoll reported, and whether it was also the one before.
    latest: Option<(Token, bool)>,
    /// The direct polls that are left, and when they run out.
    direct: (u32, Duration),
}

impl Tcp {
    /// Listens on a free one of `ports`, on all addresses. Port 0 leaves the choice to the kernel.
    pub fn listen(ports: RangeInclusive<u16>, options: SocketOptions) -> io::Result<Self> {
        let monitor = Arc::new(OutageMonitor::new(options.patience));
        let listener = Listener::bind(ports, options, monitor.clone())?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        epoll::add(&epoll, listener.socket(), epoll::EventData::new_u64(Token::LISTENER.0), epoll::EventFlags::IN)?;
        epoll::add(&epoll, &timer, epoll::EventData::new_u64(TIMER), epoll::EventFlags::IN)?;
        let mut tcp = Self {
            listener,
            monitor,
            epoll,
            timer,
            spare: None,
            options,
            started: Instant::now(),
            latest: None,
            direct: (0, Duration::ZERO),
        };
        tcp.keep_spare()?;
        Ok(tcp)
    }

    pub fn port(&self) -> u16 {
        self.listener.port()
    }

    /// Makes this network's descriptor readable after `time` at the latest.
    pub fn wake_after(&self, time: Duration) -> io::Result<()> {
        let it_value = time.max(Duration::from_nanos(1)).try_into().map_err(io::Error::other)?;
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &Itimerspec { it_interval: NO_TIME, it_value })?;
        Ok(())
    }
}

/// A rank needs a descriptor for each peer, and the usual soft limit is 1,024.
pub fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = current.map(|current| current.max(maximum.unwrap_or(u64::MAX).min(1 << 17)));
    // If this fails, running out is reported where it happens.
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

/// Readable while a poll would find work.
impl AsFd for Tcp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Network for Tcp {
    type Stream = TcpStream;
    type Address = SocketAddr;

    fn dial(&mut self, address: &SocketAddr) -> io::Result<TcpStream> {
        TcpStream::dial(*address, self.options, &self.monitor)
    }

    fn accept(&mut self) -> io::Result<TcpStream> {
        match self.listener.accept() {
            Err(error) if crate::setup::is_out_of_files(&error) && self.spare.take().is_some() => {
                self.listener.accept()
            }
            accepted => accepted,
        }
        .and_then(|socket| TcpStream::new(socket, &self.monitor))
    }

    fn watch(&mut self, stream: &TcpStream, token: Token, write: bool) -> io::Result<()> {
        let flags = if write { epoll::EventFlags::IN | epoll::EventFlags::OUT } else { epoll::EventFlags::IN };
        let data = epoll::EventData::new_u64(token.0);
        match epoll::modify(&self.epoll, stream, data, flags) {
            Err(rustix::io::Errno::NOENT) => Ok(epoll::add(&self.epoll, stream, data, flags)?),
            modified => Ok(modified?),
        }
    }

    #[inline]
    fn ready(&mut self, tokens: &mut Vec<Token>) {
        if let Some((token, true)) = self.latest {
            let now = self.now();
            if self.direct.0 > 0 && now < self.direct.1 {
                self.direct.0 -= 1;
                return tokens.push(token);
            }
            self.direct = (DIRECT_POLLS, now + DIRECT_TIME);
        }
        let mut events = [MaybeUninit::uninit(); 32];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&NO_TIME)) else { return };
        for event in events {
            match event.data.u64() {
                TIMER => drop(rustix::io::read(&self.timer, &mut [0; 8])),
                token => {
                    let token = Token(token);
                    let again = token != Token::LISTENER && self.latest.is_some_and(|(latest, _)| latest == token);
                    self.latest = Some((token, again));
                    tokens.push(token);
                }
            }
        }
    }

    #[inline]
    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    fn keep_spare(&mut self) -> io::Result<()> {
        if self.spare.is_none() {
            self.spare = Some(File::open("/")?);
        }
        Ok(())
    }
}
