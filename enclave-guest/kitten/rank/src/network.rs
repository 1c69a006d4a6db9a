//! The network of a link in a Kitten VM. A VM goes by an IP address, which appears only in messages.

use std::cell::Cell;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};

use secmpi_link::{Network, Token};
use secmpi_stream::{AGENT_PORT, Address, Stream};

use crate::Job;

/// A rank that polls this often in a row, in vain and with no more than `SPIN_GAP` between, is only waiting. It then
/// gives the processor to its neighbours until a frame or a tick.
const SPINS: u32 = 16;
const SPIN_GAP: Duration = Duration::from_micros(100);

pub(crate) struct Streams {
    job: &'static Job,
    pub port: u8,
    tokens: Vec<Weak<Cell<Option<Token>>>>,
    start: Instant,
    last_poll: Instant,
    spins: u32,
}

pub(crate) struct Pipe {
    stream: Stream,
    token: Rc<Cell<Option<Token>>>,
}

impl Streams {
    pub fn listen(job: &'static Job) -> io::Result<Self> {
        static NEXT_PORT: AtomicU8 = AtomicU8::new(AGENT_PORT + 1);
        let port = NEXT_PORT.fetch_update(Relaxed, Relaxed, |port| port.checked_add(1));
        let port = port.map_err(|_| io::Error::other("a rank can open 254 interfaces"))?;
        job.stack.listen(port);
        Ok(Self { job, port, tokens: Vec::new(), start: Instant::now(), last_poll: Instant::now(), spins: 0 })
    }

    fn pipe(&mut self, stream: Stream) -> Pipe {
        let token = Rc::default();
        self.tokens.push(Rc::downgrade(&token));
        Pipe { stream, token }
    }
}

impl Network for Streams {
    type Stream = Pipe;
    type Address = SocketAddr;

    fn dial(&mut self, address: &SocketAddr) -> io::Result<Pipe> {
        let ip =
            if address.ip().is_loopback() { self.job.grant.addresses[self.job.rank()][0].ip } else { address.ip() };
        let (vm, port) = Address::from_ip(ip).zip(address.port().try_into().ok()).ok_or(ErrorKind::HostUnreachable)?;
        Ok(self.pipe(self.job.stack.connect(vm, port)))
    }

    fn accept(&mut self) -> io::Result<Pipe> {
        let stream = self.job.stack.accept(self.port).ok_or(ErrorKind::WouldBlock)?;
        Ok(self.pipe(stream))
    }

    fn watch(&mut self, pipe: &Pipe, token: Token, _write: bool) -> io::Result<()> {
        pipe.token.set(Some(token));
        Ok(())
    }

    /// Reports every stream: a look at one costs no system call.
    fn ready(&mut self, tokens: &mut Vec<Token>) {
        let is_spinning = self.last_poll.elapsed() < SPIN_GAP;
        let came = self.job.stack.poll().unwrap_or(false);
        self.spins = if came || !is_spinning { 0 } else { self.spins + 1 };
        if self.spins == SPINS {
            let _ = self.job.stack.wait();
            self.spins = 0;
        }
        self.last_poll = Instant::now();
        self.tokens.retain(|token| token.strong_count() > 0);
        tokens.push(Token::LISTENER);
        tokens.extend(self.tokens.iter().filter_map(|token| token.upgrade()?.get()));
    }

    fn now(&self) -> Duration {
        self.last_poll - self.start
    }
}

impl secmpi_link::Stream for Pipe {}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer)
    }
}

impl Write for Pipe {
    /// Sends at once, as a socket would: the rank may not poll again for a long time.
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let length = self.stream.write(data)?;
        self.stream.flush().map(|()| length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
