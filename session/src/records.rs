//! A session's messages, counts and farewell on one connection.

use std::future::pending;
use std::io::{self, IoSlice};
use std::time::Duration;

use bytes::{BufMut, Bytes};
use secmpi_proto::frame;
use secmpi_proto::liveness::{FailureDetector, Loss};
use secmpi_proto::session::{MAX_MESSAGE, Record, SessionKind};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::loan::lend;
use crate::pipe::Pipe;
use crate::tls::{Carrier, classify};

/// The bytes that are encrypted and written at once, which should stay in the cache meanwhile.
const BATCH: usize = 120 << 10;
/// How long the peer gets to read the farewell.
const LINGER: Duration = Duration::from_secs(2);

/// Runs a session's life, which `connections` spends on one carrier after another.
pub(crate) fn spawn(pipe: &Pipe, connections: impl Future<Output = ()> + Send + 'static) {
    let pipe = pipe.clone();
    tokio::spawn(async move {
        let limit = async {
            tokio::select! {
                () = pipe.keep_time() => {}
                _ = pipe.until_lost() => {}
            }
            tokio::time::sleep(LINGER).await;
        };
        tokio::select! {
            () = connections => {}
            () = limit => {}
        }
        pipe.0.is_released.send_replace(true);
    });
}

/// Carries the session until the connection is of no more use. The peer has `received` so many messages.
pub(crate) async fn carry(pipe: &Pipe, carrier: Carrier, received: u64) {
    if pipe.0.kind == SessionKind::Packets {
        return lend(pipe, carrier).await;
    }
    let kept = {
        let outgoing = &pipe.state().outgoing;
        outgoing.consumed..=outgoing.total()
    };
    if !kept.contains(&received) {
        return pipe.give_up(violation("a wrong count"));
    }
    pipe.observe(FailureDetector::heard);
    // The last count may have been lost with the last connection.
    pipe.state().owes_heartbeat = true;
    let (mut input, output) = tokio::io::split(carrier.stream);
    // After a failed write, what is still to be read says more, such as the peer's alert.
    let write = async {
        let _ = write(pipe, output, received).await;
        pending().await
    };
    let ending = tokio::select! {
        biased;
        never = write => never,
        ending = read(pipe, &mut input) => ending,
    };
    match ending.map_err(classify) {
        Ok(loss) | Err(loss @ Loss::Untrusted(_)) => pipe.give_up(loss),
        Err(cause) => {
            tracing::debug!(%cause, "a session's connection broke");
            pipe.observe(FailureDetector::disconnected);
        }
    }
}

fn violation(what: &str) -> Loss {
    Loss::Untrusted(format!("the peer sent {what}"))
}

/// Reads until the peer ends the session, or breaks its rules.
async fn read(pipe: &Pipe, input: &mut (impl AsyncRead + Unpin)) -> io::Result<Loss> {
    loop {
        let record = frame::receive(input).await?;
        pipe.observe(FailureDetector::heard);
        let waiting = match record {
            Record::Bye(reason) => return Ok(Loss::Closed(reason)),
            Record::Message(length) if length as usize > MAX_MESSAGE => return Ok(violation("too long a message")),
            Record::Message(_) if !pipe.state().incoming.has_room() => return Ok(violation("more than its window")),
            Record::Message(length) => {
                let mut message = Vec::with_capacity(length as usize).limit(length as usize);
                while message.has_remaining_mut() {
                    if input.read_buf(&mut message).await? == 0 {
                        return Err(io::ErrorKind::UnexpectedEof.into());
                    }
                }
                let mut state = pipe.state();
                state.incoming.push(message.into_inner().into());
                state.receiver.take()
            }
            Record::Consumed(count) if count > pipe.state().outgoing.total() => return Ok(violation("a wrong count")),
            Record::Consumed(count) => {
                let mut state = pipe.state();
                while state.outgoing.consumed < count {
                    state.outgoing.pop();
                }
                state.sender.take()
            }
        };
        waiting.into_iter().for_each(std::task::Waker::wake);
    }
}

/// Sends the messages from number `next` on.
async fn write(pipe: &Pipe, mut output: impl AsyncWrite + Unpin, mut next: u64) -> io::Result<()> {
    loop {
        let batch = batch(pipe, &mut next);
        if batch.is_empty() {
            if let Some(loss) = pipe.loss() {
                return frame::send(&mut output, &Record::Bye(loss.to_string())).await;
            }
            pipe.0.work.notified().await;
            continue;
        }
        let mut slices: Vec<IoSlice> = batch.iter().map(|bytes| IoSlice::new(bytes)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let written = output.write_vectored(rest).await?;
            IoSlice::advance_slices(&mut rest, written);
        }
        output.flush().await?;
    }
}

fn batch(pipe: &Pipe, next: &mut u64) -> Vec<Bytes> {
    let (mut state, mut batch, mut size) = (pipe.state(), Vec::new(), 0);
    if state.owes_count() {
        (state.owes_heartbeat, state.unacknowledged) = (false, 0);
        batch.push(frame::encode(&Record::Consumed(state.incoming.consumed)).into());
    }
    while size < BATCH
        && let Some(message) = state.outgoing.messages.get(next.wrapping_sub(state.outgoing.consumed) as usize)
    {
        batch.extend([frame::encode(&Record::Message(message.len() as u32)).into(), message.clone()]);
        size += message.len();
        *next += 1;
    }
    batch
}
