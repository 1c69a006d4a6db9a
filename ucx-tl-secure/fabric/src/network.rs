//! A port of the carrier, as a link's [`Network`].

use std::cell::RefCell;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};
use secmpi_link::{Network, Stream, Token};
use secmpi_proto::descriptors::receive_descriptors;
use secmpi_proto::frame;

use crate::connection::{Key, Memories};
use crate::layout::{Address, POOL_SIZE, PORT_SIZE, Violation};
use crate::port::Port;
use crate::shared::SharedMemory;

const ANSWER_TIME: Duration = Duration::from_secs(60);
const MAX_ANSWER: usize = 4 << 10;

pub struct Fabric {
    port: Rc<RefCell<Port>>,
    number: u16,
    /// Holds the doorbell and the timer, for an owner that sleeps.
    epoll: OwnedFd,
    timer: OwnedFd,
    started: Instant,
}

/// It needs no descriptor. What it has written is the carrier's to deliver, even after the rank has exited.
pub struct FabricStream {
    port: Rc<RefCell<Port>>,
    key: Key,
}

impl Fabric {
    /// Takes the port that the carrier offers on a new connection: its number, its rings and the node's pool.
    ///
    /// `on_violation` is called if the carrier ever breaks a rule of the rings. Nothing arrives after that.
    pub fn attach(mut socket: UnixStream, on_violation: impl Fn(Violation) + 'static) -> io::Result<Self> {
        socket.set_read_timeout(Some(ANSWER_TIME))?;
        let answer: Result<u16, String> = frame::read(&mut socket, MAX_ANSWER)?;
        let number = answer.map_err(io::Error::other)?;
        let files = loop {
            match receive_descriptors(&socket) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                files => break files?,
            }
        };
        let [rings, pool] = &files[..] else { return Err(io::Error::other("the carrier has sent no rings")) };
        let memories = Memories {
            rings: Rc::new(SharedMemory::map(rings.as_fd(), PORT_SIZE)?),
            pool: SharedMemory::map(pool.as_fd(), POOL_SIZE)?,
        };

        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        for source in [socket.as_fd(), timer.as_fd()] {
            epoll::add(&epoll, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        let port = Rc::new(RefCell::new(Port::new(memories, socket.into(), Box::new(on_violation))));
        Ok(Self { port, number, epoll, timer, started: Instant::now() })
    }

    pub fn port(&self) -> u16 {
        self.number
    }

    /// Makes this network's descriptor readable as soon as there is news, and after `time` at the latest.
    pub fn wake_after(&self, time: Duration) -> io::Result<()> {
        let may_sleep = self.port.borrow_mut().prepare_to_sleep();
        // A timer of zero would never fire.
        let soonest = Duration::from_nanos(1);
        let time = if may_sleep { time.max(soonest) } else { soonest };
        let it_value = time.try_into().map_err(io::Error::other)?;
        let once = Itimerspec { it_interval: Timespec { tv_sec: 0, tv_nsec: 0 }, it_value };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
        Ok(())
    }

    /// The bytes that needed a further copy, because they were not read in the poll that brought them.
    pub fn bytes_copied_twice(&self) -> u64 {
        self.port.borrow().bytes_kept
    }

    fn stream(&self, key: Key) -> FabricStream {
        FabricStream { port: self.port.clone(), key }
    }
}

impl AsFd for Fabric {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Network for Fabric {
    type Stream = FabricStream;
    type Address = Address;

    fn dial(&mut self, address: &Address) -> io::Result<FabricStream> {
        let key = self.port.borrow_mut().dial(*address);
        Ok(self.stream(key))
    }

    fn accept(&mut self) -> io::Result<FabricStream> {
        let key = self.port.borrow_mut().accept().ok_or(ErrorKind::WouldBlock)?;
        Ok(self.stream(key))
    }

    fn watch(&mut self, stream: &FabricStream, token: Token, write: bool) -> io::Result<()> {
        self.port.borrow_mut().watch(stream.key, token, write);
        Ok(())
    }

    fn ready(&mut self, tokens: &mut Vec<Token>) {
        self.port.borrow_mut().poll(tokens);
    }

    fn now(&self) -> Duration {
        self.started.elapsed()
    }
}

/// The carrier, and not each rank, watches for nodes that fall silent.
impl Stream for FabricStream {}

impl Read for FabricStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.port.borrow_mut().read(self.key, buffer)
    }
}

impl Write for FabricStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.port.borrow_mut().write(self.key, bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for FabricStream {
    fn drop(&mut self) {
        self.port.borrow_mut().close(self.key);
    }
}
