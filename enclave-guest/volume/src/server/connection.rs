//! One node's stream: its requests, what each waits for, and their answers.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use secmpi_proto::frame::receive;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::timeout_at;

use super::bounds::MAX_READING;
use super::mappings::OpenRecalls;
use super::saver::Saver;
use super::stall::{Attempt, Stall};
use super::state::State;
use crate::messages::{Answer, Handle, Ino, MAX_SMALL_FILES, Reply, Request, SMALL_FILE, ToClient, ToServer, pump};

pub(super) struct Connection {
    node: usize,
    state: Rc<State>,
    saver: Rc<Saver>,
    /// The calls whose wait for a lock was interrupted.
    cancelled: RefCell<HashSet<u64>>,
    /// A permit for each byte that may yet be read.
    reading: Arc<Semaphore>,
}

impl Connection {
    pub fn new(node: usize, state: Rc<State>, saver: Rc<Saver>) -> Rc<Self> {
        let reading = Arc::new(Semaphore::new(MAX_READING as usize));
        Rc::new(Self { node, state, saver, cancelled: RefCell::default(), reading })
    }

    /// Answers the node until its stream ends, and then gives up all that it held.
    pub async fn serve(self: Rc<Self>, stream: impl AsyncRead + AsyncWrite) {
        let (input, output) = tokio::io::split(stream);
        let (outbox, queue) = unbounded_channel();
        self.state.add_node(self.node, outbox);
        let ending = tokio::select! {
            ending = self.listen(BufReader::with_capacity(64 << 10, input)) => ending,
            ending = pump(queue, output) => ending,
        };
        tracing::debug!("the volume's stream to node {} has ended: {ending:?}", self.node);

        let amid_writes = self.state.files.borrow().unfinished.handles_of(self.node);
        for handle in amid_writes {
            self.abandon(0, handle).await;
        }
        self.state.files.borrow_mut().forget(self.node);
        self.state.nodes.borrow_mut().remove(&self.node);
        self.state.follow_up();
        self.state.progress.notify_waiters();
    }

    async fn listen(self: &Rc<Self>, mut input: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut waiting = JoinSet::new();
        loop {
            match receive(&mut input).await? {
                ToServer::Call(id, request) => self.begin_call(id, request, &mut waiting).await,
                notice => self.take_notice(notice),
            }
            while let Some(ended) = waiting.try_join_next() {
                ended?;
            }
        }
    }

    fn take_notice(&self, notice: ToServer) {
        {
            let mut files = self.state.files.borrow_mut();
            let mut nodes = self.state.nodes.borrow_mut();
            let Some(node) = nodes.get_mut(&self.node) else { return };
            match notice {
                ToServer::Call(..) => unreachable!("a call is no notice"),
                ToServer::Cancel(id) => _ = self.cancelled.borrow_mut().insert(id),
                ToServer::Shared(ino) => files.shared(self.node, ino),
                ToServer::PagesDropped => files.mappings.note_answer(self.node),
                ToServer::Recalled { id, ino, names_left } => {
                    files.tree.grants.note_answer(self.node, ino, id, names_left);
                }
                ToServer::DirectoryReturned(directory) => files.tree.delegations.note_return(self.node, directory),
                ToServer::Paused(number) => {
                    files.finish_writes(self.node);
                    node.confirmed_pause = number;
                }
                ToServer::Done => {
                    files.finish_writes(self.node);
                    node.is_working = false;
                }
            }
        }
        self.state.follow_up();
        self.state.progress.notify_waiters();
    }

    /// Answers a call, or leaves it to a task in `waiting`. The node's stream is not read until this returns, which
    /// keeps its writes in order, and holds its writers back while there is no room.
    async fn begin_call(self: &Rc<Self>, id: u64, request: Request, waiting: &mut JoinSet<()>) {
        match request {
            Request::Abandon(handle) => self.abandon(id, handle).await,
            // Later requests rely on these, since the node has not waited for them.
            Request::WriteBack { .. } | Request::CreateEarly { .. } | Request::Announce { .. } => {
                self.answer(id, self.complete(id, &request).await, None)
            }
            Request::ReadSmallFiles(mut inos) => {
                inos.truncate(MAX_SMALL_FILES);
                let permit = self.reading.clone().acquire_many_owned(inos.len() as u32 * SMALL_FILE as u32).await.ok();
                let this = self.clone();
                waiting.spawn_local(async move { this.answer(id, Ok(this.read_small_files(&inos).await), permit) });
            }
            Request::Write { handle, .. } => {
                let answer = self.complete(id, &request).await;
                let ino = self.state.files.borrow().ino(self.node, handle).ok().filter(|_| answer.is_ok());
                let Some(recalls) = ino.and_then(|ino| self.open_recalls(ino)) else {
                    return self.answer(id, answer, None);
                };
                let this = self.clone();
                waiting.spawn_local(async move {
                    this.await_answers(recalls).await;
                    this.answer(id, answer, None);
                });
            }
            Request::Sync(ino) => {
                let this = self.clone();
                waiting.spawn_local(async move { this.answer(id, this.sync(id, ino).await, None) });
            }
            _ => {
                let permit = match request {
                    Request::Read { size, .. } => {
                        self.reading.clone().acquire_many_owned(size.min(MAX_READING)).await.ok()
                    }
                    _ => None,
                };
                if let Ok(answer) = self.attempt(id, &request) {
                    return self.answer(id, answer, permit);
                }
                let this = self.clone();
                waiting.spawn_local(async move { this.answer(id, this.complete(id, &request).await, permit) });
            }
        }
    }

    fn answer(&self, id: u64, answer: Answer, permit: Option<OwnedSemaphorePermit>) {
        self.state.send(self.node, &ToClient::Answer(id, answer), permit);
    }

    /// No program has asked for most of these files, so one that cannot be read does not fail the job.
    async fn read_small_files(&self, inos: &[Ino]) -> Reply {
        let (reply, missing) = self.state.files.borrow_mut().read_small_files(inos);
        if missing.is_empty() {
            return reply;
        }
        let storage = &self.state.storage;
        let _loading_turn = storage.loading.acquire().await;
        for loaded in join_all(missing.into_iter().map(|chunk| storage.load(chunk))).await {
            if let Err(error) = loaded {
                tracing::debug!("a small file was not read ahead: {error:#}");
            }
        }
        self.state.files.borrow_mut().read_small_files(inos).0
    }

    fn open_recalls(&self, ino: Ino) -> Option<OpenRecalls> {
        self.state.files.borrow().mappings.open_recalls(ino)
    }

    async fn await_answers(&self, recalls: OpenRecalls) {
        self.state.wait_until(|| self.state.files.borrow().mappings.are_answered(&recalls)).await;
    }

    /// Returns once the file as it is now is in the store, and in other nodes' mappings.
    async fn sync(&self, id: u64, ino: Ino) -> Answer {
        self.complete(id, &Request::Sync(ino)).await?;
        let last_change = self.state.files.borrow_mut().tree.last_change(ino).map_err(|_| libc::EIO)?;
        if let Some(recalls) = self.open_recalls(ino) {
            self.await_answers(recalls).await;
        }
        self.saver.make_durable(last_change).await?;
        self.complete(id, &Request::Sync(ino)).await
    }

    async fn abandon(&self, id: u64, handle: Handle) {
        self.answer(id, self.complete(id, &Request::Abandon(handle)).await, None);
        let files = self.state.files.borrow();
        let is_torn = files.unfinished.handles_of(self.node).contains(&handle);
        if is_torn && let Ok(ino) = files.ino(self.node, handle) {
            self.state.is_torn.set(true);
            let path = self.state.path(ino);
            self.state.storage.report.fail_also(format!(
                "a write to {path} was cut short and cannot be taken back, so the volume stays at its last snapshot"
            ));
        }
    }

    /// The answer, unless the request has to wait.
    fn attempt(&self, id: u64, request: &Request) -> Attempt<Answer> {
        let attempt = self.state.files.borrow_mut().attempt(self.node, request);
        self.state.follow_up();
        let storage = &self.state.storage;
        match attempt {
            Ok(reply) => Ok(Ok::<Reply, _>(reply)),
            Err(Stall::Refused(errno)) => Ok(Err(errno)),
            Err(Stall::Unsafe(errno, fault)) => {
                storage.report.fail(|| fault);
                Ok(Err(errno))
            }
            Err(Stall::Others(_)) if self.cancelled.borrow_mut().remove(&id) => Ok(Err(libc::EINTR)),
            Err(Stall::Room) => {
                let errno = storage.refusal().ok_or(Stall::Room)?;
                storage.report.fail(|| format!("a write to the volume was refused: {}", storage.report.trouble()));
                Ok(Err(errno))
            }
            Err(stall) => Err(stall),
        }
    }

    /// Attempts a request until it has an answer. The caller must send that before it awaits anything.
    async fn complete(&self, id: u64, request: &Request) -> Answer {
        let storage = &self.state.storage;
        let mut loading_turn = None;
        loop {
            let (ino, loaded) = match self.attempt(id, request) {
                Ok(answer) => return answer,
                Err(Stall::Listing(ino)) => (ino, self.load_listing(ino).await),
                Err(Stall::Chunk(ino, chunk)) => {
                    if loading_turn.is_none() {
                        loading_turn = storage.loading.acquire().await.ok();
                    }
                    (ino, storage.load(chunk).await)
                }
                Err(stall) => {
                    loading_turn = None;
                    self.wait_out(stall).await;
                    continue;
                }
            };
            if let Err(error) = loaded {
                storage.report.fail(|| format!("cannot read {} in the volume: {error:#}", self.state.path(ino)));
                return Err(libc::EIO);
            }
        }
    }

    async fn wait_out(&self, stall: Stall) {
        match stall {
            Stall::Lease(end) | Stall::Others(Some(end)) => _ = timeout_at(end, self.state.progress.notified()).await,
            Stall::Room => self.state.storage.memory.changed.notified().await,
            _ => self.state.progress.notified().await,
        }
    }

    async fn load_listing(&self, ino: Ino) -> Result<()> {
        let files = &self.state.files;
        let unlisted = files.borrow_mut().tree.directory(ino).ok().and_then(|it| it.unlisted.clone().zip(it.saved));
        let Some((once, tree)) = unlisted else { return Ok(()) };
        let fill = async || {
            let listing = self.state.storage.read(move |store| store.list(tree)).await?;
            files.borrow_mut().tree.fill(ino, listing).map_err(|_| anyhow!("its hard links do not agree"))
        };
        once.get_or_try_init(fill).await.map(drop)
    }
}
