//! Calls to the server, and what a node knows of its open files.
//!
//! All of it is behind one lock. Requests leave in the order in which the kernel made them, and each answer is acted on
//! before the next is read, so nothing here is ever older than an answer that the kernel has.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use fuser::{Errno, INodeNo, LockOwner, Notifier, ReplyWrite};
use lru::LruCache;
use secmpi_proto::frame::encode;
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;

use super::ahead::Ahead;
use super::cache::Cache;
use super::delegations::Delegations;
use super::kernel_cache::{ATTRIBUTES_ONLY, KernelCache};
use super::small_files::SmallFiles;
use super::threads::Threads;
use super::write_call::WriteCall;
use crate::messages::{Answer, Attributes, Handle, Ino, Kind, Reply, Request, Time, ToServer};

/// How often open files are announced, and the caches are swept.
pub(super) const UPKEEP: Duration = Duration::from_millis(500);
/// For so many files it is remembered which version the kernel has pages of. The others lose their pages when opened.
const MAX_PAGE_VERSIONS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

type Then = Box<dyn FnOnce(&mut Link, Result<Reply, Errno>) + Send>;

/// A request that the server has yet to answer.
struct Call {
    sent: Instant,
    /// The thread that waits for it, if it may have to wait for the store.
    thread: Option<u32>,
    /// The directories that the kernel may keep locked until it is answered.
    directories: [Option<Ino>; 2],
    then: Then,
}

/// A piece of a program's `write`.
pub(super) struct Write {
    pub offset: u64,
    pub data: Vec<u8>,
    pub appends: bool,
    /// `O_SYNC` or `O_DSYNC`.
    pub is_synchronous: bool,
    pub process: Option<LockOwner>,
    pub reply: WriteReply,
}

pub(super) struct WriteReply {
    pub handle: Handle,
    pub thread: u32,
    pub length: u32,
    pub kernel: ReplyWrite,
}

/// The server waits for an instant at which no write is half done.
pub(super) struct Pause {
    /// Its number, until this node has confirmed it.
    pub unconfirmed: Option<u64>,
    /// The writes that have begun since.
    pub held: Vec<Write>,
}

pub(super) struct Link {
    /// `None` once the server is gone.
    outbox: Option<UnboundedSender<(Vec<u8>, ())>>,
    /// Frames that are yet to be sent, and for which nobody waits.
    batch: Vec<u8>,
    pub batch_begun: Arc<Notify>,
    /// `None` until the kernel's session has begun.
    pub notifier: Option<Notifier>,
    /// A call has been sent since this was last cleared.
    pub has_asked_server: bool,
    last_id: u64,
    calls: HashMap<u64, Call>,
    pub threads: Threads,
    pub files: HashMap<Ino, File>,
    pub handles: HashMap<Handle, Opened>,
    /// The version of each file that the kernel may have pages of.
    page_versions: LruCache<Ino, Time>,
    pub cache: Cache,
    pub kernel_cache: KernelCache,
    pub small_files: SmallFiles,
    pub delegations: Delegations,
    /// The open files of which the server has not heard. Most are closed again before it needs to.
    pub unannounced: HashMap<Handle, Ino>,
    /// The kernel lets only one write to a file run at a time.
    pub write_calls: HashMap<Handle, WriteCall>,
    pub pause: Option<Pause>,
    /// Of writes that were answered early, and that the server has not confirmed.
    pub bytes_behind: usize,
    /// Writes that are answered once there are fewer `bytes_behind`.
    pub throttled: Vec<WriteReply>,
}

#[derive(Default)]
pub(super) struct File {
    handles: usize,
    pub writable_handles: usize,
    pub version: Time,
    pub size: u64,
    /// No other node has it open.
    pub is_alone: bool,
    pub has_locked: bool,
    /// The kernel has read pages of it while it was open for writing.
    pub may_be_mapped: bool,
}

/// A new file that no other node can reach without recalling its directory, so that `close` need not wait.
pub(super) struct Private {
    pub directory: Ino,
    pub written: usize,
}

pub(super) struct Opened {
    pub ino: Ino,
    is_writable: bool,
    /// `None` where reads bypass the page cache.
    pub ahead: Option<Ahead>,
    pub unconfirmed: usize,
    pub private: Option<Private>,
    /// Of a write that was answered early. It stays, since the file has a gap.
    pub error: Option<Errno>,
    /// The thread and process of a write that the server can still take back.
    pub long_writer: Option<(u32, Option<LockOwner>)>,
}

pub(super) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

impl Link {
    pub fn new(outbox: UnboundedSender<(Vec<u8>, ())>, threads: Threads) -> Self {
        let mut page_versions = LruCache::unbounded();
        page_versions.resize(MAX_PAGE_VERSIONS);
        Self {
            outbox: Some(outbox),
            batch: Vec::new(),
            batch_begun: Arc::default(),
            notifier: None,
            has_asked_server: false,
            last_id: 0,
            calls: HashMap::new(),
            threads,
            files: HashMap::new(),
            handles: HashMap::new(),
            page_versions,
            cache: Cache::default(),
            kernel_cache: KernelCache::default(),
            small_files: SmallFiles::new(),
            delegations: Delegations::default(),
            unannounced: HashMap::new(),
            write_calls: HashMap::new(),
            pause: None,
            bytes_behind: 0,
            throttled: Vec::new(),
        }
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn tell(&mut self, message: &ToServer) {
        self.send_batch();
        self.send(encode(message));
    }

    pub fn send_batch(&mut self) {
        if !self.batch.is_empty() {
            let batch = std::mem::take(&mut self.batch);
            self.send(batch);
        }
    }

    fn send(&self, frames: Vec<u8>) {
        if let Some(outbox) = &self.outbox {
            // This fails only if the stream has ended, and `close` then fails the calls.
            let _ = outbox.send((frames, ()));
        }
    }

    pub fn call(
        &mut self,
        request: Request,
        then: impl FnOnce(&mut Self, Result<Reply, Errno>) + Send + 'static,
    ) -> u64 {
        if request.depends_on_open_files() {
            self.announce_opens();
        }
        let id = self.new_id();
        if self.expect_answer(id, &request, Box::new(then)) {
            self.has_asked_server = true;
            self.tell(&ToServer::Call(id, request));
        }
        id
    }

    /// A call for which no program waits. It keeps its place in the order, but may leave later, along with others.
    pub fn call_soon(&mut self, request: Request, then: impl FnOnce(&mut Self, Result<Reply, Errno>) + Send + 'static) {
        let id = self.new_id();
        if !self.expect_answer(id, &request, Box::new(then)) {
            return;
        }
        if self.batch.is_empty() {
            self.batch_begun.notify_one();
        }
        self.batch.extend(encode(&ToServer::Call(id, request)));
    }

    /// Returns whether there is a server to answer. If not, the call has failed.
    fn expect_answer(&mut self, id: u64, request: &Request, then: Then) -> bool {
        if self.outbox.is_none() {
            then(self, Err(Errno::EIO));
            return false;
        }
        self.calls.insert(id, Call { sent: Instant::now(), thread: None, directories: request.directories(), then });
        true
    }

    /// Whether a request waits for the server that may hold this directory's lock.
    pub fn is_waiting_in(&self, directory: Ino) -> bool {
        self.calls.values().any(|call| call.directories.contains(&Some(directory)))
    }

    /// Tells the server of the files that were opened without it, so that it keeps them and knows that they are shared.
    pub fn announce_opens(&mut self) {
        for (handle, ino) in std::mem::take(&mut self.unannounced) {
            self.call_soon(Request::Announce { ino, handle }, move |_, answer| {
                if let Err(error) = answer {
                    // It was removed while this node was out of reach. Reading it will fail.
                    tracing::warn!("the volume's server no longer has the open inode {ino}: {error:?}");
                }
            });
        }
    }

    /// A call that may wait for the store, and that ends with `EINTR` if `thread` is killed meanwhile.
    pub fn call_for(
        &mut self,
        thread: u32,
        request: Request,
        then: impl FnOnce(&mut Self, Result<Reply, Errno>) + Send + 'static,
    ) {
        let id = self.call(request, then);
        self.set_caller(id, thread);
    }

    /// Makes a call that was just sent one like those of [`Self::call_for`].
    pub fn set_caller(&mut self, id: u64, thread: u32) {
        if let Some(call) = self.calls.get_mut(&id) {
            call.thread = Some(thread);
        }
    }

    /// Ends the calls of threads that have waited this long and are being killed. The server still carries them out.
    pub fn release_killed_callers(&mut self, waited: Duration) {
        let is_killed = |call: &Call| call.thread.is_some_and(|thread| self.threads.is_being_killed(thread));
        let ended: Vec<_> = self.calls.extract_if(|_, call| call.sent.elapsed() > waited && is_killed(call)).collect();
        for (_, call) in ended {
            (call.then)(self, Err(Errno::EINTR));
        }
    }

    pub fn answer(&mut self, id: u64, mut answer: Answer) {
        let Some(Call { sent, then, .. }) = self.calls.remove(&id) else { return };
        if let Ok(reply) = &mut answer {
            reply.for_each_attributes(|attributes| {
                attributes.lease = attributes.lease.saturating_sub(sent.elapsed());
                self.learn(attributes);
            });
        }
        then(self, answer.map_err(Errno::from_i32));
    }

    fn learn(&mut self, attributes: &Attributes) {
        self.files.entry(attributes.ino).and_modify(|file| file.learn(attributes));
        if self.delegations.is_ahead_in(attributes.ino) {
            self.cache.renew(attributes);
        } else {
            self.cache.learn(attributes);
        }
    }

    /// This node has changed an inode, and is about to tell its kernel so.
    pub fn note_own_change(&mut self, attributes: &Attributes) {
        self.cache.note_change(attributes);
        // The kernel drops a changed directory's attributes by itself, but would take the old ones back from an answer
        // that another process has yet to pick up. This call cannot block, since the request holds the directory.
        if attributes.kind == Kind::Directory
            && let Some(notifier) = &self.notifier
            && let Err(error) = notifier.inval_inode(INodeNo(attributes.ino), ATTRIBUTES_ONLY, 0)
        {
            tracing::debug!("the kernel has not dropped the attributes of inode {}: {error}", attributes.ino);
        }
    }

    /// Fails every call, now and later. A process that waits for one cannot even be killed.
    pub fn close(&mut self) {
        self.outbox = None;
        self.cache = Cache::default();
        self.files.values_mut().for_each(|file| file.is_alone = false);
        std::mem::take(&mut self.calls).into_values().for_each(|call| (call.then)(self, Err(Errno::EIO)));
    }

    pub fn opened(
        &mut self,
        handle: Handle,
        is_writable: bool,
        attributes: &Attributes,
        is_alone: bool,
        is_cached: bool,
    ) {
        let file = self.files.entry(attributes.ino).or_default();
        file.handles += 1;
        file.writable_handles += usize::from(is_writable);
        file.is_alone = is_alone;
        file.learn(attributes);
        let ahead = is_cached.then(Ahead::default);
        let opened = Opened {
            ino: attributes.ino,
            is_writable,
            ahead,
            unconfirmed: 0,
            private: None,
            error: None,
            long_writer: None,
        };
        self.handles.insert(handle, opened);
    }

    /// Whether the kernel's pages of a file may be of an older version. The caller has them dropped.
    pub fn has_old_pages(&mut self, attributes: &Attributes) -> bool {
        self.page_versions.put(attributes.ino, attributes.changed) != Some(attributes.changed)
    }

    /// Whether this version of a file has been open here, so that the kernel is likely to have its pages.
    pub fn has_had_open(&self, ino: Ino, version: Time) -> bool {
        self.page_versions.peek(&ino) == Some(&version)
    }

    pub fn release(&mut self, handle: Handle) {
        self.write_calls.remove(&handle);
        let is_private = self.handles.get(&handle).is_some_and(|opened| opened.private.is_some());
        if let Some(opened) = self.handles.remove(&handle)
            && let Some(file) = self.files.get_mut(&opened.ino)
        {
            file.handles -= 1;
            file.writable_handles -= usize::from(opened.is_writable);
            if file.handles == 0 {
                self.files.remove(&opened.ino);
            }
        }
        if self.unannounced.remove(&handle).is_some() {
            return;
        }
        if is_private {
            self.call_soon(Request::Release(handle), |_, _| {});
        } else {
            self.call(Request::Release(handle), |_, _| {});
        }
    }

    pub fn error_of(&self, handle: Handle) -> Result<(), Errno> {
        self.handles.get(&handle).and_then(|opened| opened.error).map_or(Ok(()), Err)
    }
}

impl File {
    fn learn(&mut self, attributes: &Attributes) {
        (self.version, self.size) = (attributes.changed, attributes.size);
    }
}
