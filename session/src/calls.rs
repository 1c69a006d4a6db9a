//! Requests and their replies, each on a stream of its own.

use std::io;

use secmpi_proto::frame::{receive, send};
use secmpi_proto::liveness::Loss;
use secmpi_proto::request::{Call, Refusal, Reply};
use tokio::io::AsyncWrite;

use crate::streams::{Connection, Stream};

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error(transparent)]
    Refused(Refusal),
    /// The session has ended. The request may or may not have been carried out.
    #[error(transparent)]
    Lost(Loss),
    #[error("the request broke off: {0}")]
    Stream(io::Error),
}

impl Connection {
    /// Sends a request, and waits out any outage until its reply comes.
    pub async fn call<R: Call>(&self, request: R) -> Result<R::Reply, CallError> {
        let (reply, _stream) = self.exchange(request).await?;
        Ok(reply)
    }

    /// Sends a request after whose reply more follows, and returns the stream for that.
    pub async fn open<R: Call<Reply = ()>>(&self, request: R) -> Result<Stream, CallError> {
        let ((), stream) = self.exchange(request).await?;
        Ok(stream)
    }

    async fn exchange<R: Call>(&self, request: R) -> Result<(R::Reply, Stream), CallError> {
        let explain = |error| self.pipe.loss().map_or(CallError::Stream(error), CallError::Lost);
        let mut stream = self.open_stream().await.map_err(explain)?;
        send(&mut stream, &R::Message::from(request)).await.map_err(explain)?;
        let reply: Reply<R::Reply> = receive(&mut stream).await.map_err(explain)?;
        Ok((reply.map_err(CallError::Refused)?, stream))
    }
}

fn into_refusal(error: anyhow::Error) -> Refusal {
    // A refusal that has been given a context would lose it, so only a bare one keeps its type.
    let is_bare = error.chain().count() == 1;
    match error.downcast_ref::<Refusal>() {
        Some(refusal) if is_bare => refusal.clone(),
        _ => Refusal::failed(error),
    }
}

/// Sends the reply to a request of type `R`. A refusal is sent, and then returned as an error too.
pub async fn reply<R: Call>(
    stream: &mut (impl AsyncWrite + Unpin),
    result: anyhow::Result<R::Reply>,
) -> Result<(), CallError> {
    let reply = result.map_err(into_refusal);
    send(stream, &reply).await.map_err(CallError::Stream)?;
    reply.map(drop).map_err(CallError::Refused)
}

/// Accepts or refuses a request of type `R` after whose reply more follows. Returns what is needed to serve it.
pub async fn accept_call<R: Call<Reply = ()>, T>(
    stream: &mut (impl AsyncWrite + Unpin),
    result: anyhow::Result<T>,
) -> Result<T, CallError> {
    let result = result.map_err(into_refusal);
    send(stream, &result.as_ref().map(drop)).await.map_err(CallError::Stream)?;
    result.map_err(CallError::Refused)
}
