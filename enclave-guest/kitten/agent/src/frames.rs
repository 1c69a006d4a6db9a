//! The VM's one mailbox, shared between the agent's streams and the rank's.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use secmpi_stream::{AGENT_PORT, Address, Carrier, Stack, Stream, port_of};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Frames that wait for the agent, or for a rank that computes. More are dropped, and sent again.
const QUEUE: usize = 256;
const BATCH: usize = 32;

type Queue = VecDeque<(Address, Vec<u8>)>;

struct Shared {
    mailbox: Box<dyn Carrier>,
    for_agent: Queue,
    for_rank: Queue,
    waiting: Vec<Waker>,
}

#[derive(Clone)]
struct Mailbox(Arc<Mutex<Shared>>);

/// The agent's share of the frames, and the one that was last given out.
struct Own(Mailbox, Vec<u8>);

#[derive(Clone)]
pub(crate) struct Frames {
    mailbox: Mailbox,
    stack: Stack,
}

/// A stream for the agent's sessions.
pub(crate) struct Connection(Stream, Mailbox);

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shared {
    fn sort(&mut self) -> io::Result<bool> {
        for count in 0..BATCH {
            let Some((from, payload)) = self.mailbox.receive()? else { return Ok(count > 0) };
            // Word that a VM is down has no port. The rank will hear of it by its end.
            let is_ranks = port_of(payload).is_some_and(|port| port != AGENT_PORT);
            let queue = if is_ranks { &mut self.for_rank } else { &mut self.for_agent };
            if queue.len() < QUEUE {
                queue.push_back((from, payload.into()));
            }
        }
        Ok(true)
    }
}

impl Frames {
    pub fn new(mailbox: Box<dyn Carrier>) -> Self {
        let (for_agent, for_rank, waiting) = Default::default();
        let mailbox = Mailbox(Arc::new(Mutex::new(Shared { mailbox, for_agent, for_rank, waiting })));
        let stack = Stack::new(Own(mailbox.clone(), Vec::new()), u32::from_ne_bytes(secmpi_wire::random()));
        stack.listen(AGENT_PORT);
        Self { mailbox, stack }
    }

    /// Moves the agent's frames, and wakes the tasks that wait for them. Tells whether any frame came.
    pub fn poll(&self) -> io::Result<bool> {
        let came = self.mailbox.lock().sort()?;
        let is_agents = self.stack.poll()?;
        if is_agents {
            std::mem::take(&mut self.mailbox.lock().waiting).into_iter().for_each(Waker::wake);
        }
        Ok(came || is_agents)
    }

    pub fn wait(&self) -> io::Result<()> {
        self.mailbox.lock().mailbox.wait()
    }

    pub fn accept(&self) -> Option<Connection> {
        self.stack.accept(AGENT_PORT).map(|stream| Connection(stream, self.mailbox.clone()))
    }

    pub fn connect(&self, to: Address) -> Connection {
        Connection(self.stack.connect(to, AGENT_PORT), self.mailbox.clone())
    }

    pub fn agent_has_work(&self) -> bool {
        !self.mailbox.lock().for_agent.is_empty()
    }

    pub fn rank_has_work(&self) -> bool {
        !self.mailbox.lock().for_rank.is_empty()
    }

    pub fn send_for_rank(&self, to: Address, payload: &[u8]) -> io::Result<()> {
        self.mailbox.lock().mailbox.send(to, payload)
    }

    pub fn receive_for_rank(&self) -> io::Result<Option<(Address, Vec<u8>)>> {
        let mut shared = self.mailbox.lock();
        if shared.for_rank.is_empty() {
            shared.sort()?;
        }
        Ok(shared.for_rank.pop_front())
    }

    pub fn drop_ranks(&self) {
        self.mailbox.lock().for_rank.clear();
    }
}

impl Carrier for Own {
    fn send(&mut self, to: Address, payload: &[u8]) -> io::Result<()> {
        self.0.lock().mailbox.send(to, payload)
    }

    fn receive(&mut self) -> io::Result<Option<(Address, &[u8])>> {
        let Some((from, payload)) = self.0.lock().for_agent.pop_front() else { return Ok(None) };
        self.1 = payload;
        Ok(Some((from, &self.1)))
    }

    fn wait(&mut self) -> io::Result<()> {
        self.0.lock().mailbox.wait()
    }
}

impl Connection {
    fn settle<T>(&self, result: io::Result<T>, context: &Context) -> Poll<io::Result<T>> {
        match result.as_ref().map_err(io::Error::kind) {
            Err(ErrorKind::WouldBlock) => {
                let waiting = &mut self.1.lock().waiting;
                if !waiting.iter().any(|known| known.will_wake(context.waker())) {
                    waiting.push(context.waker().clone());
                }
                Poll::Pending
            }
            // To a session, that is a port on which nothing listens any more.
            Err(ErrorKind::HostUnreachable) => Poll::Ready(Err(ErrorKind::ConnectionRefused.into())),
            _ => Poll::Ready(result),
        }
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        let room = into.initialize_unfilled_to(into.remaining().min(16 << 10));
        let read = self.0.read(room).map(|length| into.advance(length));
        self.settle(read, context)
    }
}

/// What is written leaves with the next [`Frames::poll`].
impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        let written = self.0.write(data);
        self.settle(written, context)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
