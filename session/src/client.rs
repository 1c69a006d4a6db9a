//! The end of a session that makes its connections.

use std::future::pending;
use std::time::Duration;

use futures_util::future::BoxFuture;
use secmpi_proto::frame;
use secmpi_proto::session::{Hello, Kind, Welcome};
use tokio::time::{Instant, sleep, timeout};

use crate::carrier::{Carrier, ConnectError};
use crate::pipe::{End, Health, Pipe};
use crate::records;

/// The pause between attempts grows with the outage, within these bounds.
const PAUSES: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(15));
/// A peer that closed its connection and then refuses so many in a row is dead.
const REFUSALS: u32 = 5;
const WELCOME_LIMIT: Duration = Duration::from_secs(60);

/// One attempt at a connection, which must end by itself, and must admit only the session's peer.
pub trait Dial: Fn() -> BoxFuture<'static, Result<Carrier, ConnectError>> + Send + Sync + 'static {}
impl<T: Fn() -> BoxFuture<'static, Result<Carrier, ConnectError>> + Send + Sync + 'static> Dial for T {}

/// Begins a session, which takes messages at once. If it is given a `first` connection, that one must work.
pub fn dial(kind: Kind, patience: u32, first: Option<Carrier>, dial: impl Dial) -> Pipe {
    let pipe = Pipe::new(patience);
    let hello = Hello { session: secmpi_wire::random(), kind, patience, attempt: 0, received: None };
    records::spawn(&pipe, connections(pipe.clone(), hello, first, dial));
    pipe
}

async fn connections(pipe: Pipe, mut hello: Hello, mut next: Option<Carrier>, dial: impl Dial) {
    let mut must_work = next.is_some();
    while pipe.end().is_none() {
        let mut carrier = match next.take() {
            Some(carrier) => carrier,
            None => tokio::select! {
                Some(carrier) = redial(&pipe, &dial) => carrier,
                _ = pipe.ended() => return,
            },
        };
        hello.attempt += 1;
        hello.received = hello.received.map(|_| pipe.state().incoming.total());
        match greet(&mut carrier, &hello).await {
            Ok(Welcome::Received(received)) => {
                (hello.received, must_work) = (Some(0), false);
                // A silent connection is kept until another is there: its peer may only be stopped.
                next = tokio::select! {
                    () = records::carry(&pipe, carrier, received) => None,
                    carrier = replace_when_silent(&pipe, &dial) => Some(carrier),
                };
            }
            Ok(Welcome::Unknown) => pipe.close("the node has given this session up"),
            Err(miss) if must_work => pipe.set(Health::Ended(End::Dead(miss.to_string()))),
            Err(miss) => {
                pipe.state().last_miss = Some(miss.to_string());
                sleep(PAUSES.0).await;
            }
        }
    }
}

async fn greet(carrier: &mut Carrier, hello: &Hello) -> Result<Welcome, ConnectError> {
    // If the server has refused this key, the write may fail, and the alert that says so is still to be read.
    let _ = frame::send(&mut carrier.stream, hello).await;
    let welcome = timeout(WELCOME_LIMIT, frame::receive(&mut carrier.stream)).await;
    Ok(welcome.map_err(|_| ConnectError::Unreachable("no answer".into()))??)
}

async fn replace_when_silent(pipe: &Pipe, dial: &impl Dial) -> Carrier {
    // The connection's first poll may come after this one's.
    let _ = pipe.until(|health| *health == Health::Up).await;
    while pipe.until(|health| *health == Health::Silent).await.is_ok() {
        tokio::select! {
            Some(carrier) = redial(pipe, dial) => return carrier,
            _ = pipe.until(|health| *health == Health::Up) => {}
        }
    }
    pending().await
}

/// Tries until there is a connection. If the peer turns out to be dead, it ends the session instead.
async fn redial(pipe: &Pipe, dial: &impl Dial) -> Option<Carrier> {
    let (began, mut refusals) = (Instant::now(), 0);
    let why = loop {
        let miss = match dial().await {
            Ok(carrier) => return Some(carrier),
            Err(miss) => miss,
        };
        // A refusal after mere silence may be a firewall's.
        let counts = matches!(miss, ConnectError::Refused(_)) && *pipe.health().borrow() == Health::Cut;
        refusals = if counts { refusals + 1 } else { 0 };
        match miss {
            ConnectError::Gone(why) => break why,
            _ if refusals == REFUSALS => break "its agent has ended".into(),
            miss => pipe.state().last_miss = Some(miss.to_string()),
        }
        sleep((began.elapsed() / 8).clamp(PAUSES.0, PAUSES.1)).await;
    };
    pipe.set(Health::Ended(End::Dead(why)));
    None
}

/// For a session's server: when the connection is cut, finds out by `dial` whether the client is dead.
pub async fn probe_when_cut(pipe: Pipe, dial: impl Dial) {
    while pipe.until(|health| *health == Health::Cut).await.is_ok() {
        let probe = async {
            while redial(&pipe, &dial).await.is_some() {
                sleep(PAUSES.1).await;
            }
        };
        tokio::select! {
            () = probe => {}
            _ = pipe.until(|health| *health == Health::Up) => {}
        }
    }
}
