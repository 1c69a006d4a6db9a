//! A session with one peer, as a worker carries it on one connection after another.

use std::any::Any;
use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use secmpi_proto::liveness::{HEARTBEAT, Liveness, Loss};
use secmpi_session::{ALTERED, Io, Loan, Pipe};
use secmpi_wire::record::RecordError;
use secmpi_wire::{JobId, Suite};
use socket2::SockRef;
use tokio::io::unix::AsyncFd;
use tokio::io::{BufReader, Interest, Ready};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::{MissedTickBehavior, interval};

use crate::addresses::Addresses;
use crate::outbox::{Drained, Outbox};
use crate::packet;
use crate::reader::{Reader, Record};
use crate::writer::Writer;

/// The most that may wait in the socket without having been sent. The rest waits in the backlog, which is fair.
const UNSENT_LIMIT: u32 = 64 << 10;

type Socket = AsyncFd<Arc<OwnedFd>>;

pub(crate) struct Session {
    pub job: JobId,
    pub suite: Suite,
    pub addresses: Arc<Addresses>,
    pub node: usize,
    pub pipe: Pipe,
    pub outbox: Arc<Outbox>,
    /// The worker's queue of the job's device.
    pub device: Arc<OwnedFd>,
}

impl Session {
    /// Returns when the session has ended.
    pub async fn run(self) {
        while let Ok(loan) = self.pipe.borrow_connection().await {
            let ending = self.carry(loan).await;
            self.outbox.connect(None);
            if let Err(cause) = ending {
                tracing::debug!(node = self.node, %cause, "a connection of the private network broke");
            }
        }
    }

    async fn carry(&self, loan: Loan) -> io::Result<()> {
        let Loan { carrier, mut lender } = loan;
        let records = carrier.into_records(self.job, self.suite).map_err(|error| {
            self.pipe.give_up(Loss::Untrusted(format!("cannot encrypt the private network: {error}")));
            io::Error::other(error)
        })?;
        let socket = Arc::new(into_socket(records.stream, self.node)?);
        let writer = Writer::new(socket.clone(), records.sealer);
        // SAFETY: the descriptor is owned, and never closed or replaced while it is registered.
        let socket = unsafe { AsyncFd::register(socket) }?;

        let first_record = Notify::new();
        let send = async {
            if !records.is_client {
                first_record.notified().await;
            }
            self.outbox.connect(Some(writer));
            // After a failed write, what is still to be read says more, such as the peer's farewell.
            let _ = self.send(&socket).await;
            pending().await
        };
        tokio::select! {
            never = send => never,
            loss = self.receive(&socket, Reader::new(records.opener), &first_record) => self.pipe.give_up(loss?),
            () = lender.closed() => {}
        }
        Ok(())
    }

    /// Sends the heartbeats, the backlog, and at last the farewell.
    async fn send(&self, socket: &Socket) -> io::Result<()> {
        let mut heartbeats = interval(HEARTBEAT);
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let liveness = self.pipe.liveness();
            if let Liveness::Lost(loss) = liveness {
                self.write_out(socket, Outbox::drain).await?;
                self.outbox.say_farewell(&loss.to_string());
                return self.write_out(socket, Outbox::hold_back).await;
            }
            // A silent connection may well be replaced, and what it was given would be lost with it.
            let step = if liveness == Liveness::Up { Outbox::drain } else { Outbox::hold_back };
            let keep_sending = async {
                loop {
                    self.write_out(socket, step).await?;
                    self.outbox.overflow.notified().await;
                }
            };
            tokio::select! {
                failure = keep_sending => return failure,
                _ = heartbeats.tick() => self.outbox.beat(),
                _ = self.pipe.changed_from(&liveness) => {}
            }
        }
    }

    /// Repeats `step` whenever the socket has room, until it has nothing left to send.
    async fn write_out(&self, socket: &Socket, step: fn(&Outbox) -> io::Result<Drained>) -> io::Result<()> {
        while socket.async_io(Interest::WRITABLE, |_| step(&self.outbox)).await? == Drained::Partly {
            yield_now().await;
        }
        Ok(())
    }

    /// Hands the peer's packets to the job. Returns why the session is over, or fails if only the connection is.
    async fn receive(&self, socket: &Socket, mut reader: Reader, first_record: &Notify) -> io::Result<Loss> {
        loop {
            let mut readiness = socket.readable().await?;
            let Ok(read) = readiness.try_io(|socket| reader.read(socket)) else { continue };
            let is_socket_empty = read?;
            if is_socket_empty {
                readiness.clear_ready_matching(Ready::READABLE);
            }

            let mut has_heard = false;
            let mut is_idle = false;
            loop {
                let record = match reader.next() {
                    Ok(Some(record)) => record,
                    Ok(None) => break,
                    Err(RecordError::BadTag) => return Ok(Loss::Untrusted(ALTERED.into())),
                    Err(error) => return Ok(Loss::Untrusted(error.to_string())),
                };
                has_heard = true;
                is_idle = matches!(record, Record::Heartbeat);
                match record {
                    Record::Packet(packet) => self.deliver(packet),
                    Record::Heartbeat => {}
                    Record::Farewell(reason) => return Ok(Loss::Closed(reason)),
                }
            }
            if has_heard {
                self.pipe.heard();
                first_record.notify_one();
            }
            if is_idle {
                reader.shrink();
            }
            if !is_socket_empty {
                yield_now().await;
            }
        }
    }

    fn deliver(&self, packet: &[u8]) {
        let is_in_its_own_name = packet::source(packet, &self.addresses) == Some(self.node);
        if is_in_its_own_name {
            // The kernel takes a packet at once, or drops it as any network may.
            let _ = rustix::io::write(&self.device, packet);
        }
    }
}

/// A socket that does not block. A stream through the first node is no socket, so a pair of them stands in for it.
fn into_socket(stream: Box<dyn Io>, node: usize) -> io::Result<OwnedFd> {
    let direct = into_tcp(stream);
    tracing::info!(node, is_direct = direct.is_ok(), "the private network has a new connection");
    match direct {
        Ok(stream) => {
            SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_LIMIT)?;
            Ok(stream.into_std()?.into())
        }
        Err(stream) => bridge(stream),
    }
}

/// An agent's listener has looked at the first byte through a `BufReader`, which the handshake has long emptied.
fn into_tcp(stream: Box<dyn Io>) -> Result<TcpStream, Box<dyn Io>> {
    downcast::<TcpStream>(stream).or_else(|stream| downcast::<BufReader<TcpStream>>(stream).map(BufReader::into_inner))
}

fn downcast<T: Io>(stream: Box<dyn Io>) -> Result<T, Box<dyn Io>> {
    if !(&*stream as &dyn Any).is::<T>() {
        return Err(stream);
    }
    Ok(*(stream as Box<dyn Any>).downcast().expect("its type was just checked"))
}

fn bridge(stream: Box<dyn Io>) -> io::Result<OwnedFd> {
    let (near, mut far) = UnixStream::pair()?;
    let (mut from_peer, mut to_peer) = tokio::io::split(stream);
    tokio::spawn(async move {
        let (mut from_worker, mut to_worker) = far.split();
        // Either end's closing shows the other that the connection broke.
        tokio::select! {
            _ = tokio::io::copy(&mut from_peer, &mut to_worker) => {}
            _ = tokio::io::copy(&mut from_worker, &mut to_peer) => {}
        }
    });
    Ok(near.into_std()?.into())
}
