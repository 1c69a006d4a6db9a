//! A store that a node reaches through its owner. Only what the store itself would see passes here, and
//! the store's credentials.
//!
//! Each request and each reply is a framed message with a body of raw bytes after it. Replies come in the order of
//! their requests. Every request may be repeated, so those that a broken stream leaves open are sent on the next.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Arc, Mutex, mpsc};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use futures_util::future::try_join;
use secmpi_proto::frame;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, watch};

use super::access::Objects;
use super::backend::{Backend, Class, MAX_OBJECT, Name, is_full};
use crate::id::Id;

/// How many requests of one stream the owner works on at once.
const PARALLEL: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
enum Request {
    List(Class),
    Read(Name, Option<Range<u64>>),
    Write(Name),
    Remove(Name),
    /// The reply is the store's address, with credentials that were just looked up.
    Renew,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Done,
    Missing,
    Failed { message: String, is_full: bool },
}

async fn send(output: &mut (impl AsyncWrite + Unpin), head: impl Serialize, body: &[u8]) -> io::Result<()> {
    output.write_all(&frame::encode(&(head, body.len() as u64))).await?;
    output.write_all(body).await?;
    output.flush().await
}

async fn receive<T: DeserializeOwned>(input: &mut (impl AsyncRead + Unpin)) -> io::Result<(T, Vec<u8>)> {
    let (head, length): (T, u64) = frame::receive(input).await?;
    if length > MAX_OBJECT {
        return Err(io::Error::new(ErrorKind::InvalidData, format!("{length} bytes; the limit is {MAX_OBJECT}")));
    }
    let mut body = vec![0; length as usize];
    input.read_exact(&mut body).await?;
    Ok((head, body))
}

struct Call {
    request: Request,
    body: Bytes,
    reply: mpsc::Sender<(Reply, Vec<u8>)>,
}

#[derive(Default)]
struct Calls {
    open: VecDeque<Call>,
    /// How many of them are on the present stream.
    sent: usize,
    /// Counts the streams; only the newest may touch the calls.
    stream: u64,
    is_closed: bool,
}

/// The node's end. Calls wait while no stream is carried, since an absent owner may return.
#[derive(Clone, Default)]
pub struct Relay {
    calls: Arc<Mutex<Calls>>,
    changed: Arc<Notify>,
    /// Counts the values of [`OwnerNeeded`].
    needs: watch::Sender<usize>,
}

/// While this lives, the node cannot use the store without its owner.
pub struct OwnerNeeded(watch::Sender<usize>);

impl Drop for OwnerNeeded {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl Relay {
    pub fn need_owner(&self) -> OwnerNeeded {
        self.needs.send_modify(|count| *count += 1);
        OwnerNeeded(self.needs.clone())
    }

    /// The count is above zero while the owner is needed.
    pub fn watch_needs(&self) -> watch::Receiver<usize> {
        self.needs.subscribe()
    }

    /// Returns the store's address as a frame.
    pub(super) fn renew(&self) -> Result<Vec<u8>> {
        Ok(self.call(Request::Renew, Bytes::new())?.unwrap_or_default())
    }

    pub fn objects(&self) -> Objects {
        Objects::new(self.clone())
    }

    /// Carries calls over `stream`, whose other end is in [`serve`], until it breaks or a later one takes its place.
    pub async fn carry(&self, stream: impl AsyncRead + AsyncWrite) -> io::Result<()> {
        let (mut input, mut output) = tokio::io::split(stream);
        let number = {
            let mut calls = self.calls.lock().unwrap();
            (calls.stream, calls.sent) = (calls.stream + 1, 0);
            calls.stream
        };
        self.changed.notify_waiters();
        let calls = || {
            let calls = self.calls.lock().unwrap();
            if calls.stream == number { Ok(calls) } else { Err(io::Error::from(ErrorKind::ConnectionAborted)) }
        };
        let next = || {
            let mut calls = calls()?;
            let next = calls.open.get(calls.sent).map(|call| (call.request.clone(), call.body.clone()));
            calls.sent += usize::from(next.is_some());
            io::Result::Ok(next)
        };
        let requests = async {
            loop {
                let changed = self.changed.notified();
                match next()? {
                    Some((request, body)) => send(&mut output, request, &body).await?,
                    None => changed.await,
                }
            }
        };
        let replies = async {
            loop {
                let reply = receive(&mut input).await?;
                let mut calls = calls()?;
                calls.sent = calls.sent.checked_sub(1).ok_or_else(|| io::Error::other("a reply to no request"))?;
                let _ = calls.open.pop_front().map(|call| call.reply.send(reply));
            }
        };
        try_join(requests, replies).await.map(|((), ())| ())
    }

    /// Gives up on the other end: every waiting and later call fails.
    pub fn close(&self) {
        let mut calls = self.calls.lock().unwrap();
        *calls = Calls { stream: calls.stream + 1, is_closed: true, ..Calls::default() };
        self.changed.notify_waiters();
    }

    fn call(&self, request: Request, body: Bytes) -> Result<Option<Vec<u8>>> {
        let (reply, replied) = mpsc::channel();
        let call = Call { request, body, reply };
        match &mut *self.calls.lock().unwrap() {
            Calls { is_closed: true, .. } => drop(call),
            calls => calls.open.push_back(call),
        }
        self.changed.notify_waiters();
        match replied.recv().map_err(|_| anyhow!("the owner, through whom this node reached the store, is gone"))? {
            (Reply::Done, body) => Ok(Some(body)),
            (Reply::Missing, _) => Ok(None),
            (Reply::Failed { message, is_full }, _) => {
                Err(io::Error::new(if is_full { ErrorKind::StorageFull } else { ErrorKind::Other }, message).into())
            }
        }
    }
}

impl Backend for Relay {
    fn list(&self, class: Class) -> Result<Vec<(Id, u64)>> {
        let body = self.call(Request::List(class), Bytes::new())?.unwrap_or_default();
        Ok(frame::read(&mut &body[..], body.len())?)
    }

    fn read(&self, name: Name, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        self.call(Request::Read(name, range), Bytes::new())
    }

    fn write(&self, name: Name, bytes: Bytes) -> Result<()> {
        self.call(Request::Write(name), bytes).map(drop)
    }

    fn remove(&self, name: Name) -> Result<()> {
        self.call(Request::Remove(name), Bytes::new()).map(drop)
    }
}

/// What a job does with its volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    Read,
    Write,
}

/// What a node asks to do to a store.
pub(crate) enum Change<'a> {
    Add(Name, &'a [u8]),
    Remove(Name),
}

fn answer(
    renew: &impl Fn() -> Result<Vec<u8>>,
    objects: &Objects,
    permit: &impl Fn(Change) -> Result<()>,
    request: Request,
    body: Vec<u8>,
) -> Result<Option<Vec<u8>>> {
    match request {
        Request::Renew => renew().map(Some),
        Request::List(class) => Ok(Some(frame::encode(&objects.backend.list(class)?))),
        Request::Read(name, range) => objects.backend.read(name, range),
        Request::Write(name) => {
            permit(Change::Add(name, &body))?;
            objects.backend.write(name, body.into()).map(|()| Some(Vec::new()))
        }
        Request::Remove(name) => {
            permit(Change::Remove(name))?;
            objects.backend.remove(name).map(|()| Some(Vec::new()))
        }
    }
}

/// The owner's end: answers a [`Relay`] until its stream ends, and makes the changes that `permit` passes.
/// `renew` gives the reply to [`Request::Renew`].
pub(crate) async fn serve(
    stream: impl AsyncRead + AsyncWrite,
    renew: impl Fn() -> Result<Vec<u8>> + Send + Sync + 'static,
    objects: Objects,
    permit: impl Fn(Change) -> Result<()> + Send + Sync + 'static,
) -> io::Result<()> {
    let renew = Arc::new(renew);
    let permit = Arc::new(permit);
    let (mut input, mut output) = tokio::io::split(stream);
    let (started, mut answers) = tokio::sync::mpsc::channel(PARALLEL);
    let requests = async move {
        while let Ok(place) = started.reserve().await {
            let (request, body) = match receive(&mut input).await {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
                received => received?,
            };
            let (renew, objects, permit) = (renew.clone(), objects.clone(), permit.clone());
            place.send(tokio::task::spawn_blocking(move || answer(&*renew, &objects, &*permit, request, body)));
        }
        Ok(())
    };
    let replies = async {
        while let Some(answer) = answers.recv().await {
            let (reply, body) = match answer.await? {
                Ok(Some(body)) => (Reply::Done, body),
                Ok(None) => (Reply::Missing, Vec::new()),
                Err(error) => (Reply::Failed { message: format!("{error:#}"), is_full: is_full(&error) }, Vec::new()),
            };
            send(&mut output, reply, &body).await?;
        }
        Ok(())
    };
    try_join(requests, replies).await.map(|((), ())| ())
}
