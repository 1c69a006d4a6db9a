//! Many byte streams on one session, each with its own flow control.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use secmpi_proto::session::MAX_MESSAGE;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt};

use crate::pipe::Pipe;

const MAX_STREAMS: usize = 4096;
/// yamux's least for that many streams, and room for a few to grow on a long link.
const ALL_WINDOWS: usize = MAX_STREAMS * yamux::DEFAULT_CREDIT as usize + (16 << 20);
const HEADER: usize = 12;

/// Dropping it ends both directions, unless it was shut down before.
pub type Stream = Compat<yamux::Stream>;
/// The streams that the peer opens. It ends with the session.
pub type Incoming = mpsc::UnboundedReceiver<Stream>;

#[derive(Clone)]
pub struct Connection {
    pub pipe: Pipe,
    wanted: mpsc::UnboundedSender<oneshot::Sender<Stream>>,
}

impl Connection {
    pub fn client(pipe: Pipe) -> (Self, Incoming) {
        Self::start(pipe, yamux::Mode::Client)
    }

    pub fn server(pipe: Pipe) -> (Self, Incoming) {
        Self::start(pipe, yamux::Mode::Server)
    }

    fn start(pipe: Pipe, mode: yamux::Mode) -> (Self, Incoming) {
        let mut config = yamux::Config::default();
        config.set_max_connection_receive_window(Some(ALL_WINDOWS)).set_max_num_streams(MAX_STREAMS);
        config.set_split_send_size(MAX_MESSAGE - HEADER);
        let bytes = PipeBytes { pipe: pipe.clone(), unread: Bytes::new(), unsent: Vec::new() };
        let mut mux = yamux::Connection::new(bytes, config, mode);
        let ((wanted, mut wishes), (opened, incoming)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let (mut wish, ending) = (None::<oneshot::Sender<Stream>>, pipe.clone());
        let drive = poll_fn(move |context| {
            loop {
                if wish.is_none()
                    && let Poll::Ready(next) = wishes.poll_recv(context)
                {
                    wish = next;
                }
                if wish.is_some()
                    && let Poll::Ready(stream) = mux.poll_new_outbound(context)
                {
                    let _ = wish.take().zip(stream.ok()).map(|(wish, stream)| wish.send(stream.compat()));
                    continue;
                }
                match ready!(mux.poll_next_inbound(context)) {
                    Some(Ok(stream)) => drop(opened.send(stream.compat())),
                    Some(Err(error)) => return Poll::Ready(format!("the streams failed: {error}")),
                    None => return Poll::Ready("the peer ended its streams".into()),
                }
            }
        });
        tokio::spawn(async move { ending.close(&drive.await) });
        (Self { pipe, wanted }, incoming)
    }

    /// A stream on which nothing has been said yet.
    pub async fn open_stream(&self) -> io::Result<Stream> {
        let (opened, stream) = oneshot::channel();
        // If the session has ended, the sender is dropped here, and the wait below fails.
        let _ = self.wanted.send(opened);
        stream.await.map_err(|_| io::Error::other("the session has no room for another stream"))
    }
}

/// Joins two streams until either ends.
pub async fn splice(one: impl AsyncRead + AsyncWrite, other: impl AsyncRead + AsyncWrite) {
    let ((mut from_one, mut to_one), (mut from_other, mut to_other)) = (tokio::io::split(one), tokio::io::split(other));
    tokio::select! {
        _ = tokio::io::copy(&mut from_one, &mut to_other) => {}
        _ = tokio::io::copy(&mut from_other, &mut to_one) => {}
    }
}

/// A session's messages as the one byte stream that yamux wants.
struct PipeBytes {
    pipe: Pipe,
    unread: Bytes,
    unsent: Vec<u8>,
}

impl futures_util::AsyncRead for PipeBytes {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, into: &mut [u8]) -> Poll<io::Result<usize>> {
        while self.unread.is_empty() {
            self.unread = Bytes::new();
            let Some(message) = ready!(self.pipe.poll_receive(context)) else { return Poll::Ready(Ok(0)) };
            self.unread = message;
        }
        let length = self.unread.len().min(into.len());
        self.unread.copy_to_slice(&mut into[..length]);
        Poll::Ready(Ok(length))
    }
}

impl futures_util::AsyncWrite for PipeBytes {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        if self.unsent.len() == MAX_MESSAGE {
            ready!(self.as_mut().poll_flush(context))?;
        }
        let length = data.len().min(MAX_MESSAGE - self.unsent.len());
        self.unsent.extend_from_slice(&data[..length]);
        Poll::Ready(Ok(length))
    }

    /// What is written after the session's end is dropped: what came before the end must still be read.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        if !self.unsent.is_empty() {
            ready!(self.pipe.poll_room(context));
            let message = std::mem::take(&mut self.unsent);
            self.pipe.try_send(message.into());
        }
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.poll_flush(context)
    }
}
