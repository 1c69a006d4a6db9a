//! The network of a link in a Kitten VM: streams over the mailbox.

use crate::Agent;
use crate::messages::CONTROL_PORT;
use secmpi_link::{Network, Token};
use secmpi_stream::{Address, Stream};
use std::cell::Cell;
use std::io::{self, ErrorKind, Read, Write};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A rank that polls this often in a row, in vain and with no more than `SPIN_GAP` between, is only waiting. It then
/// gives the processor to its neighbours until a frame or a tick.
const SPINS: u32 = 32;
const SPIN_GAP: Duration = Duration::from_micros(100);

/// Where a link listens.
#[derive(Clone, Copy, Debug)]
pub struct Endpoint {
    vm: Address,
    port: u8,
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "node {}, VM {}", self.vm.node, self.vm.vm)
    }
}

impl Agent {
    /// The link on `port` of the VM with this index in the roster.
    pub fn endpoint(&self, rank: usize, port: u8) -> Option<Endpoint> {
        self.assignment().addresses.get(rank).map(|&vm| Endpoint { vm: Address::from_bytes(vm), port })
    }
}

pub struct MailboxNetwork {
    agent: Arc<Agent>,
    port: u8,
    tokens: Vec<Weak<Cell<Option<Token>>>>,
    start: Instant,
    last_poll: Instant,
    spins: u32,
}

pub struct Pipe {
    stream: Stream,
    token: Rc<Cell<Option<Token>>>,
}

impl MailboxNetwork {
    /// Listens on `port`, which no other link of this VM may have, and which is not 0.
    pub fn new(agent: Arc<Agent>, port: u8) -> Self {
        assert_ne!(port, CONTROL_PORT);
        agent.stack.listen(port);
        Self { agent, port, tokens: Vec::new(), start: Instant::now(), last_poll: Instant::now(), spins: 0 }
    }

    fn pipe(&mut self, stream: Stream) -> Pipe {
        let token = Rc::default();
        self.tokens.push(Rc::downgrade(&token));
        Pipe { stream, token }
    }
}

impl Network for MailboxNetwork {
    type Stream = Pipe;
    type Address = Endpoint;

    fn dial(&mut self, endpoint: &Endpoint) -> io::Result<Pipe> {
        Ok(self.pipe(self.agent.stack.connect(endpoint.vm, endpoint.port)))
    }

    fn accept(&mut self) -> io::Result<Pipe> {
        let stream = self.agent.stack.accept(self.port).ok_or(ErrorKind::WouldBlock)?;
        Ok(self.pipe(stream))
    }

    fn watch(&mut self, pipe: &Pipe, token: Token, _write: bool) -> io::Result<()> {
        pipe.token.set(Some(token));
        Ok(())
    }

    /// Reports every stream: a look at one costs no system call.
    fn ready(&mut self, tokens: &mut Vec<Token>) {
        let spinning = self.last_poll.elapsed() < SPIN_GAP;
        self.spins = if self.agent.poll() || !spinning { 0 } else { self.spins.saturating_add(1) };
        if self.spins >= SPINS {
            self.agent.sleep();
            // A few more polls take in what ended the sleep.
            self.spins = SPINS - 4;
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
