//! Many byte streams on one connection, each with its own flow control, and a heartbeat.
//!
//! A frame is a kind (one byte), a stream and a number (four little-endian bytes each), and for `DATA` that many bytes.
//! Streams simply end when the connection fails, so whatever must show truncation has a last message of its own.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use secmpi_proto::control::Reply;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::sync::{Semaphore, mpsc, watch};

use crate::{receive, send, tls};

/// A peer that sends nothing for this long is gone.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(20);
const HEARTBEAT: Duration = Duration::from_secs(2);
const MAX_DATA: usize = 64 << 10;
/// The bytes that one stream may have on their way, in each direction.
const WINDOW: u32 = 2 << 20;
const MAX_STREAMS: usize = 4096;

const OPEN: u8 = 0;
const DATA: u8 = 1;
/// The receiver has passed on this many bytes.
const CREDIT: u8 = 2;
/// The sender has no more to send.
const END: u8 = 3;
/// The receiver reads no more.
const STOP: u8 = 4;
const PING: u8 = 5;

pub type Stream = DuplexStream;
/// The streams that the peer opens. It ends with the connection; once it is dropped, the peer may open none.
pub type Incoming = mpsc::UnboundedReceiver<Stream>;

/// Clients number their streams evenly and servers oddly.
pub(crate) enum Side {
    Client = 0,
    Server = 1,
}

/// A handle on a connection, which lasts until it fails or either end closes it.
#[derive(Clone)]
pub struct Connection(Arc<Shared>);

struct Shared {
    /// Bounded by the streams' windows.
    frames: mpsc::UnboundedSender<Vec<u8>>,
    streams: Mutex<HashMap<u32, Ends>>,
    next_stream: AtomicU32,
    silent_beats: AtomicU32,
    closed: watch::Sender<Option<String>>,
}

/// The connection's side of one stream.
struct Ends {
    arrived: Option<mpsc::UnboundedSender<Vec<u8>>>,
    unacknowledged: u32,
    credit: Arc<Semaphore>,
}

pub(crate) fn start(stream: impl AsyncRead + AsyncWrite + Send + 'static, side: Side) -> (Connection, Incoming) {
    let (frames, queue) = mpsc::unbounded_channel();
    let (opened, incoming) = mpsc::unbounded_channel();
    let connection = Connection(Arc::new(Shared {
        frames,
        streams: Mutex::default(),
        next_stream: AtomicU32::new(side as u32),
        silent_beats: AtomicU32::new(0),
        closed: watch::Sender::new(None),
    }));
    let this = connection.clone();
    tokio::spawn(async move {
        let (input, output) = tokio::io::split(stream);
        // After a failed write, what is still to be read says more, such as the peer's alert.
        let write = async {
            let _ = write_frames(output, queue).await;
            std::future::pending().await
        };
        let reason = tokio::select! {
            Err(error) = this.read_frames(input, &opened) => tls::explain(&error),
            () = this.beat() => format!("no answer for {} s", SILENCE_LIMIT.as_secs()),
            reason = this.closed() => reason,
            reason = write => reason,
        };
        this.close(&reason);
    });
    (connection, incoming)
}

async fn write_frames(
    mut output: impl AsyncWrite + Unpin,
    mut queue: mpsc::UnboundedReceiver<Vec<u8>>,
) -> io::Result<()> {
    while let Some(mut frames) = queue.recv().await {
        while frames.len() < MAX_DATA
            && let Ok(frame) = queue.try_recv()
        {
            frames.extend_from_slice(&frame);
        }
        output.write_all(&frames).await?;
        output.flush().await?;
    }
    Ok(())
}

fn violation(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the peer sent {what}"))
}

impl Connection {
    pub fn open(&self) -> Stream {
        let id = self.0.next_stream.fetch_add(2, Relaxed);
        self.queue(OPEN, id, 0, &[]);
        self.add_stream(id)
    }

    /// Sends a request on a new stream, and returns its reply and the rest of the stream.
    pub async fn call<T: DeserializeOwned>(&self, request: &impl Serialize) -> io::Result<(T, Stream)> {
        let mut stream = self.open();
        let reply = async {
            send(&mut stream, request).await?;
            receive::<Reply<T>>(&mut stream).await
        };
        let reply = reply.await.map_err(|error| self.0.closed.borrow().clone().map_or(error, io::Error::other))?;
        Ok((reply.map_err(io::Error::other)?, stream))
    }

    /// Waits until the connection is gone, and says why.
    pub async fn closed(&self) -> String {
        let mut closed = self.0.closed.subscribe();
        closed.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone()).unwrap_or_default()
    }

    /// Drops the connection at once, with whatever has not been sent. The first reason given stays.
    pub fn close(&self, reason: &str) {
        self.0.closed.send_modify(|closed| _ = closed.get_or_insert_with(|| reason.to_owned()));
        self.streams().drain().for_each(|(_, ends)| ends.credit.close());
    }

    fn streams(&self) -> MutexGuard<'_, HashMap<u32, Ends>> {
        self.0.streams.lock().expect("nothing panics while it holds the streams")
    }

    fn queue(&self, kind: u8, id: u32, number: u32, data: &[u8]) {
        // A closed connection has already ended its streams.
        let _ = self.0.frames.send([&[kind][..], &id.to_le_bytes(), &number.to_le_bytes(), data].concat());
    }

    /// Counts beats, not time, so that a pause of this process is not blamed on the peer.
    async fn beat(&self) {
        while HEARTBEAT * self.0.silent_beats.fetch_add(1, Relaxed) < SILENCE_LIMIT {
            self.queue(PING, 0, 0, &[]);
            tokio::time::sleep(HEARTBEAT).await;
        }
    }

    async fn read_frames(
        &self,
        mut input: impl AsyncRead + Unpin,
        opened: &mpsc::UnboundedSender<Stream>,
    ) -> io::Result<()> {
        loop {
            let (kind, id, number) = (input.read_u8().await?, input.read_u32_le().await?, input.read_u32_le().await?);
            self.0.silent_beats.store(0, Relaxed);
            match kind {
                OPEN if self.streams().len() >= MAX_STREAMS => return Err(violation("too many requests at once")),
                OPEN if opened.is_closed() || self.streams().contains_key(&id) => {
                    return Err(violation("a stream out of turn"));
                }
                OPEN => drop(opened.send(self.add_stream(id))),
                DATA if !(1..=MAX_DATA).contains(&(number as usize)) => {
                    return Err(violation("a frame of a wrong size"));
                }
                DATA => {
                    let mut data = vec![0; number as usize];
                    input.read_exact(&mut data).await?;
                    self.deliver(id, data)?;
                }
                CREDIT => self.with_stream(id, |ends| ends.credit.add_permits(number.min(WINDOW) as usize)),
                END => self.with_stream(id, |ends| ends.arrived = None),
                STOP => self.with_stream(id, |ends| ends.credit.close()),
                PING => {}
                _ => return Err(violation("an unknown frame")),
            }
        }
    }

    fn with_stream(&self, id: u32, change: impl FnOnce(&mut Ends)) {
        if let Some(ends) = self.streams().get_mut(&id) {
            change(ends);
        }
    }

    fn deliver(&self, id: u32, data: Vec<u8>) -> io::Result<()> {
        let mut streams = self.streams();
        let Some(Ends { arrived: Some(arrived), unacknowledged, .. }) = streams.get_mut(&id) else { return Ok(()) };
        *unacknowledged += data.len() as u32;
        if *unacknowledged > WINDOW {
            return Err(violation("more than its window"));
        }
        let _ = arrived.send(data);
        Ok(())
    }

    fn add_stream(&self, id: u32) -> Stream {
        let (theirs, ours) = tokio::io::duplex(MAX_DATA);
        if self.0.closed.borrow().is_some() {
            return theirs;
        }
        let (arrived, arrivals) = mpsc::unbounded_channel();
        let credit = Arc::new(Semaphore::new(WINDOW as usize));
        self.streams().insert(id, Ends { arrived: Some(arrived), unacknowledged: 0, credit: credit.clone() });
        let this = self.clone();
        tokio::spawn(async move {
            let (input, output) = tokio::io::split(ours);
            tokio::join!(this.pump_out(id, input, &credit), this.pump_in(id, output, arrivals));
            this.streams().remove(&id);
        });
        theirs
    }

    /// Ends with its input. Once the peer stops reading, the rest is dropped, so that a writer never hangs.
    async fn pump_out(&self, id: u32, mut input: ReadHalf<Stream>, credit: &Semaphore) {
        let mut buffer = Vec::with_capacity(MAX_DATA);
        while let Ok(length @ 1..) = input.read_buf(&mut buffer).await {
            let Ok(permit) = credit.acquire_many(length as u32).await else { break };
            permit.forget();
            self.queue(DATA, id, length as u32, &buffer);
            buffer.clear();
        }
        self.queue(END, id, 0, &[]);
        let _ = tokio::io::copy(&mut input, &mut tokio::io::sink()).await;
    }

    async fn pump_in(&self, id: u32, mut output: WriteHalf<Stream>, mut arrivals: mpsc::UnboundedReceiver<Vec<u8>>) {
        while let Some(data) = arrivals.recv().await {
            if output.write_all(&data).await.is_err() {
                return self.queue(STOP, id, 0, &[]);
            }
            self.with_stream(id, |ends| ends.unacknowledged -= data.len() as u32);
            self.queue(CREDIT, id, data.len() as u32, &[]);
        }
        let _ = output.shutdown().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Connection, Incoming) {
        let (near, far) = tokio::io::duplex(4096);
        (start(near, Side::Client).0, start(far, Side::Server).1)
    }

    #[tokio::test(start_paused = true)]
    async fn a_stream_that_nobody_reads_holds_up_only_itself() {
        let (connection, mut incoming) = pair();
        let data: Vec<u8> = (0..2 * WINDOW).map(|at| (at % 251) as u8).collect();
        let (mut bulk, sent) = (connection.open(), data.clone());
        let writer = tokio::spawn(async move { bulk.write_all(&sent).await });
        let mut unread = incoming.recv().await.unwrap();
        tokio::time::sleep(3 * SILENCE_LIMIT).await;
        assert!(!writer.is_finished());

        connection.open().write_u8(7).await.unwrap();
        assert_eq!(incoming.recv().await.unwrap().read_u8().await.unwrap(), 7);
        let mut received = Vec::new();
        unread.read_to_end(&mut received).await.unwrap();
        assert!(received == data);
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_peer_fails_a_waiting_call() {
        let (near, _far) = tokio::io::duplex(4096);
        let error = start(near, Side::Client).0.call::<()>(&()).await.unwrap_err();
        assert_eq!(error.to_string(), "no answer for 20 s");
    }

    #[tokio::test]
    async fn a_peer_that_ignores_the_limits_is_dropped() {
        let header = |kind, number: usize| [&[kind, 1, 0, 0, 0][..], &(number as u32).to_le_bytes()].concat();
        let open = |id: u32| [&[OPEN][..], &id.to_le_bytes(), &[0; 4]].concat();
        let full = [header(DATA, MAX_DATA), vec![0; MAX_DATA]].concat();
        let cases = [
            (header(DATA, MAX_DATA + 1), "a frame of a wrong size"),
            (header(DATA, 0), "a frame of a wrong size"),
            (header(OPEN, 0).repeat(2), "a stream out of turn"),
            ((0..=MAX_STREAMS as u32).flat_map(open).collect(), "too many requests at once"),
            (header(9, 0), "an unknown frame"),
            ([header(OPEN, 0), full.repeat(WINDOW as usize / MAX_DATA + 3)].concat(), "more than its window"),
        ];
        for (bytes, what) in cases {
            let (near, mut far) = tokio::io::duplex(2 * WINDOW as usize);
            let (connection, _incoming) = start(near, Side::Client);
            far.write_all(&bytes).await.unwrap();
            assert_eq!(connection.closed().await, format!("the peer sent {what}"));
        }
    }
}
