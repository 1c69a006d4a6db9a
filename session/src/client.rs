//! The end of a session that makes its connections.

use std::future::pending;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use secmpi_proto::frame;
use secmpi_proto::liveness::Loss;
use secmpi_proto::session::{Hello, Opening, SessionKind, Welcome};
use tokio::time::{Instant, sleep, timeout};

use crate::pipe::Pipe;
use crate::records;
use crate::tls::{Carrier, classify};

/// The pause between attempts grows with the outage, within these bounds.
const MIN_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(15);
const WELCOME_LIMIT: Duration = Duration::from_secs(60);

/// One attempt at a connection, which must end by itself, and must admit only the session's peer.
pub trait Dial: Fn() -> BoxFuture<'static, Result<Carrier, Loss>> + Send + Sync + 'static {}
impl<T: Fn() -> BoxFuture<'static, Result<Carrier, Loss>> + Send + Sync + 'static> Dial for T {}

/// Begins a session, which takes messages at once. If it is given a `first` connection, that one must work.
pub fn dial(kind: SessionKind, patience: u32, first: Option<Carrier>, dial: impl Dial) -> Pipe {
    let pipe = Pipe::new(kind, patience);
    let hello = Hello { session: secmpi_wire::random(), kind, patience, attempt: 0, received: None };
    records::spawn(&pipe, keep_connected(pipe.clone(), hello, first, dial));
    pipe
}

/// Begins a session that is never resumed on another connection.
pub fn dial_once(kind: SessionKind, patience: u32, carrier: Carrier) -> Pipe {
    dial(kind, patience, Some(carrier), || pending().boxed())
}

async fn keep_connected(pipe: Pipe, mut hello: Hello, mut next: Option<Carrier>, dial: impl Dial) {
    let mut must_work = next.is_some();
    while pipe.loss().is_none() {
        let mut carrier = match next.take() {
            Some(carrier) => carrier,
            None => tokio::select! {
                carrier = redial(&pipe, &dial) => carrier,
                _ = pipe.until_lost() => return,
            },
        };
        hello.attempt += 1;
        hello.received = hello.received.map(|_| pipe.state().incoming.total());
        match greet(&mut carrier, &hello).await {
            Ok(Welcome::Received(received)) => {
                hello.received = Some(0);
                must_work = false;
                // A silent connection is kept until another is there: its peer may only be stopped.
                next = tokio::select! {
                    biased;
                    () = records::carry(&pipe, carrier, received) => None,
                    carrier = replace_when_silent(&pipe, &dial) => Some(carrier),
                };
            }
            Ok(Welcome::Unknown) => pipe.close("the node has given up this session"),
            Err(loss) if must_work => pipe.give_up(loss),
            Err(loss) => {
                note_failure(&pipe, loss);
                sleep(MIN_BACKOFF).await;
            }
        }
    }
}

async fn greet(carrier: &mut Carrier, hello: &Hello) -> Result<Welcome, Loss> {
    // If the server has refused this key, the write may fail, and the alert that says so is still to be read.
    let _ = frame::send(&mut carrier.stream, &Opening::Hello(hello.clone())).await;
    match timeout(WELCOME_LIMIT, frame::receive(&mut carrier.stream)).await {
        Ok(welcome) => welcome.map_err(classify),
        Err(_) => Err(Loss::Unreachable("no answer".into())),
    }
}

async fn replace_when_silent(pipe: &Pipe, dial: &impl Dial) -> Carrier {
    while pipe.until_silent().await.is_ok() {
        tokio::select! {
            carrier = redial(pipe, dial) => return carrier,
            _ = pipe.until_up() => {}
        }
    }
    pending().await
}

/// Tries until there is a connection. The caller stops it when the session ends.
async fn redial(pipe: &Pipe, dial: &impl Dial) -> Carrier {
    let began = Instant::now();
    loop {
        match dial().await {
            Ok(carrier) => return carrier,
            Err(loss) => note_failure(pipe, loss),
        }
        let backoff = (began.elapsed() / 8).clamp(MIN_BACKOFF, MAX_BACKOFF);
        sleep(backoff).await;
    }
}

fn note_failure(pipe: &Pipe, loss: Loss) {
    let cause = loss.to_string();
    let before = pipe.state().last_connect_error.replace(cause.clone());
    if before.as_ref() != Some(&cause) {
        tracing::debug!(%cause, "cannot connect a session");
    }
    pipe.observe(|detector| detector.failed_to_connect(loss));
}
