//! The volume's server. It runs on one thread, and does each request in one step or not at all.

mod blocks;
mod content;
mod cut;
mod files;
mod lease;
mod locks;
mod names;
mod stall;
mod storage;
mod tree;
mod unfinished;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use secmpi_proto::frame::{encode, receive};
use secmpi_proto::status::VolumeStatus;
use secmpi_store::Store;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until, timeout_at};

use self::cut::Cut;
use self::files::Files;
use self::stall::{Attempt, Stall};
use self::storage::Storage;
use self::tree::Tree;
use crate::messages::{Answer, Handle, Ino, Reply, Request, ToClient, ToServer, pump};

/// The most bytes of reads that one node has waiting here.
const MAX_READING: u32 = 8 << 20;
/// The most requests that wait for chunks at once. Theirs must fit in the cache together.
const MAX_LOADING: usize = 16;

type Outbox = UnboundedSender<(Vec<u8>, Option<OwnedSemaphorePermit>)>;

pub struct Server {
    files: RefCell<Files>,
    storage: Storage,
    outboxes: RefCell<HashMap<usize, Outbox>>,
    /// The nodes on which the job may still have processes.
    working: watch::Sender<HashSet<usize>>,
    /// A lock or a file was given up, or a wait was cancelled.
    released: Notify,
    cancelled: RefCell<HashSet<(usize, u64)>>,
    loading: Semaphore,
    /// Held while a snapshot is made.
    saving: Mutex<()>,
    /// A snapshot waits for an instant at which no write is half done. It gets `None` if none will come.
    wanted_cut: Cell<Option<oneshot::Sender<Option<Cut>>>>,
    /// Half of a write could not be taken back.
    is_torn: Cell<bool>,
}

/// A request that is on its way to its answer.
struct Call {
    node: usize,
    id: u64,
    request: Request,
    room: Option<OwnedSemaphorePermit>,
}

impl Server {
    pub fn new(store: Store, is_writable: bool, nodes: usize) -> Rc<Self> {
        let (root, storage) = (store.root(), Storage::new(store));
        Rc::new(Self {
            files: RefCell::new(Files::new(Tree::new(root, storage.memory.clone(), is_writable, nodes > 1))),
            storage,
            outboxes: RefCell::default(),
            working: watch::Sender::default(),
            released: Notify::new(),
            cancelled: RefCell::default(),
            loading: Semaphore::new(MAX_LOADING),
            saving: Mutex::default(),
            wanted_cut: Cell::new(None),
            is_torn: Cell::new(false),
        })
    }

    pub fn status(&self) -> watch::Receiver<VolumeStatus> {
        self.storage.status.subscribe()
    }

    /// Stores what is written, so that there is room for more. It never returns.
    pub async fn drain(&self) {
        self.storage.drain().await
    }

    /// It never returns; failures show in [`Self::status`].
    pub async fn take_snapshots(&self, interval: Duration) {
        loop {
            sleep(interval).await;
            let _ = self.snapshot().await;
        }
    }

    /// Takes a snapshot once every node has ended the job's processes, or is lost. After an error it may be tried again.
    pub async fn finish(&self) -> Result<()> {
        let _ = self.working.subscribe().wait_for(HashSet::is_empty).await;
        self.snapshot().await
    }

    async fn snapshot(&self) -> Result<()> {
        let _turn = self.saving.lock().await;
        let (wanted, cut) = oneshot::channel();
        self.wanted_cut.set(Some(wanted));
        self.follow_up();
        let Some(cut) = cut.await?.filter(|cut| !cut.is_empty()) else { return Ok(()) };
        let save = async {
            self.storage.store_all(cut.dirty_blocks()).await?;
            let cut = cut.into_chunks();
            self.storage.call(move |store| cut.write(store)).await
        };
        let saved = save.await;
        self.storage.note(&saved);
        let (id, saved) = saved?;
        saved.note_in(&mut self.files.borrow_mut().tree);
        self.storage.status.send_modify(|status| status.snapshot = Some(id.0));
        Ok(())
    }

    /// Answers a node's [`crate::Mount`] until its stream ends.
    pub async fn serve(self: Rc<Self>, node: usize, stream: impl AsyncRead + AsyncWrite) {
        let ((input, output), (outbox, queue)) = (tokio::io::split(stream), unbounded_channel());
        self.outboxes.borrow_mut().insert(node, outbox);
        self.working.send_modify(|working| _ = working.insert(node));
        tokio::select! {
            _ = self.listen(node, BufReader::with_capacity(64 << 10, input)) => {}
            _ = pump(queue, output) => {}
        }
        self.outboxes.borrow_mut().remove(&node);
        let torn = self.files.borrow().unfinished.handles_of(node);
        for handle in torn {
            self.abandon(node, 0, handle).await;
        }
        self.files.borrow_mut().forget(node);
        self.follow_up();
        self.working.send_modify(|working| _ = working.remove(&node));
    }

    async fn abandon(self: &Rc<Self>, node: usize, id: u64, handle: Handle) {
        self.clone().complete(Call { node, id, request: Request::Abandon(handle), room: None }).await;
        let files = self.files.borrow();
        if let (true, Ok(ino)) = (files.unfinished.handles_of(node).contains(&handle), files.ino(node, handle)) {
            self.is_torn.set(true);
            let path = self.path(ino);
            let fault =
                format!("half of a write to {path} cannot be taken back: the volume stays at its last snapshot");
            self.storage.status.send_modify(|status| status.fault = Some(fault));
        }
    }

    async fn listen(self: &Rc<Self>, node: usize, mut input: impl AsyncRead + Unpin) -> io::Result<()> {
        let (reading, mut waiting) = (Arc::new(Semaphore::new(MAX_READING as usize)), JoinSet::new());
        loop {
            match receive(&mut input).await? {
                ToServer::Call(id, Request::Abandon(handle)) => self.abandon(node, id, handle).await,
                ToServer::Call(id, request) => {
                    let room = match request {
                        Request::Read { size, .. } => {
                            reading.clone().acquire_many_owned(size.min(MAX_READING)).await.ok()
                        }
                        _ => None,
                    };
                    let mut call = Call { node, id, request, room };
                    // While a write waits, so does its node's stream. That keeps their order, and holds the writers back.
                    if matches!(call.request, Request::Write { .. }) {
                        self.clone().complete(call).await;
                    } else if self.attempt(&mut call).is_err() {
                        while waiting.try_join_next().is_some() {}
                        waiting.spawn_local(self.clone().complete(call));
                    }
                }
                ToServer::Cancel(id) => {
                    self.cancelled.borrow_mut().insert((node, id));
                    self.released.notify_waiters();
                }
                ToServer::Shared(ino) => {
                    self.files.borrow_mut().shared(node, ino);
                    self.follow_up();
                }
                ToServer::Done => {
                    self.files.borrow_mut().settle(node);
                    self.follow_up();
                    self.working.send_modify(|working| _ = working.remove(&node));
                }
            }
        }
    }

    /// Answers the call, unless it has to wait.
    fn attempt(&self, call: &mut Call) -> Attempt<()> {
        let attempt = self.files.borrow_mut().attempt(call.node, &call.request);
        let answer = match (attempt, self.storage.error.get()) {
            (Ok(_), Some(error)) if matches!(call.request, Request::Sync(_)) => Ok(Err(error)),
            (Ok(reply), _) => Ok(Ok::<Reply, _>(reply)),
            (Err(Stall::Refused(error)), _) => Ok(Err(error)),
            (Err(Stall::Others(_)), _) if self.cancelled.borrow_mut().remove(&(call.node, call.id)) => {
                Ok(Err(libc::EINTR))
            }
            (Err(Stall::Room), Some(error)) => {
                let why = self.storage.status.borrow().trouble.clone().unwrap_or_default();
                self.storage.note_fault(|| format!("a write to the volume was refused: {why}"));
                Ok(Err(error))
            }
            (Err(stall), _) => Err(stall),
        };
        let answered = answer.map(|answer| self.answer(call, answer));
        self.follow_up();
        answered
    }

    async fn complete(self: Rc<Self>, mut call: Call) {
        let mut turn = None;
        while let Err(stall) = self.attempt(&mut call) {
            let (ino, loaded) = match stall {
                Stall::Listing(ino) => (ino, self.list(ino).await),
                Stall::Chunk(ino, chunk) => {
                    if turn.is_none() {
                        turn = self.loading.acquire().await.ok();
                    }
                    (ino, self.storage.load(chunk).await)
                }
                stall => {
                    turn = None;
                    self.wait_out(stall).await;
                    continue;
                }
            };
            if let Err(error) = loaded {
                self.storage.note_fault(|| format!("cannot read {} in the volume: {error:#}", self.path(ino)));
                return self.answer(&mut call, Err(libc::EIO));
            }
        }
    }

    async fn wait_out(&self, stall: Stall) {
        match stall {
            Stall::Lease(end) => sleep_until(end).await,
            Stall::Others(Some(end)) => _ = timeout_at(end, self.released.notified()).await,
            Stall::Room => self.storage.memory.changed.notified().await,
            _ => self.released.notified().await,
        }
    }

    async fn list(&self, ino: Ino) -> Result<()> {
        let wanted = self.files.borrow_mut().tree.directory(ino).ok().and_then(|it| it.unlisted.clone().zip(it.saved));
        let Some((once, tree)) = wanted else { return Ok(()) };
        let fill = async || {
            let listing = self.storage.call(move |store| store.list(tree)).await?;
            self.files.borrow_mut().tree.fill(ino, listing).map_err(|_| anyhow::anyhow!("its hard links do not agree"))
        };
        once.get_or_try_init(fill).await.map(drop)
    }

    fn path(&self, ino: Ino) -> String {
        format!("{:?}", self.files.borrow().tree.path(ino))
    }

    fn answer(&self, call: &mut Call, answer: Answer) {
        self.send(call.node, &ToClient::Answer(call.id, answer), call.room.take());
    }

    fn send(&self, node: usize, message: &ToClient, room: Option<OwnedSemaphorePermit>) {
        if let Some(outbox) = self.outboxes.borrow().get(&node) {
            let _ = outbox.send((encode(message), room));
        }
    }

    /// Does what the last step has made due, before any other step.
    fn follow_up(&self) {
        let files = &mut *self.files.borrow_mut();
        files.recalls.drain(..).for_each(|(node, ino)| self.send(node, &ToClient::Share(ino), None));
        if std::mem::take(&mut files.has_released) {
            self.released.notify_waiters();
        }
        if files.unfinished.is_empty()
            && let Some(wanted) = self.wanted_cut.take()
        {
            let _ = wanted.send((!self.is_torn.get()).then(|| Cut::of(&files.tree)));
        }
    }
}
