//! A read buffer that exists only while it holds something. rustls asks for 4 KiB at a time, and peers are mostly idle.

use std::any::Any;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

const SIZE: usize = 96 << 10;

/// Any stream that can carry a session.
pub trait Io: Any + AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: Any + AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub(crate) struct Buffered {
    inner: Box<dyn Io>,
    unread: BytesMut,
}

impl Buffered {
    pub fn new(inner: impl Io + 'static) -> Self {
        Self { inner: Box::new(inner), unread: BytesMut::new() }
    }

    /// Whatever is unread is lost.
    pub fn into_inner(self) -> Box<dyn Io> {
        self.inner
    }
}

impl AsyncRead for Buffered {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.unread.is_empty() {
            let mut buffer = std::mem::take(&mut this.unread);
            buffer.reserve(SIZE);
            ready!(std::pin::pin!(this.inner.read_buf(&mut buffer)).poll(context))?;
            this.unread = buffer;
        }
        let length = this.unread.len().min(into.remaining());
        into.put_slice(&this.unread[..length]);
        this.unread.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Buffered {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        data: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write_vectored(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}
