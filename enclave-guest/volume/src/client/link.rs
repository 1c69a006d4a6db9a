//! Calls to the server, and what a node knows of its open files.
//!
//! All of it is behind one lock. Requests leave in the order in which the kernel made them, and each answer is acted on
//! before the next is read, so nothing here is ever older than an answer that the kernel has.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use fuser::{Errno, LockOwner, ReplyWrite};
use secmpi_proto::frame::encode;
use tokio::sync::mpsc::UnboundedSender;

use super::ahead::Ahead;
use super::threads::Threads;
use super::write_call::WriteCall;
use crate::messages::{Answer, Attributes, Handle, Ino, Reply, Request, Time, ToServer};

type Then = Box<dyn FnOnce(&mut Link, Result<Reply, Errno>) + Send>;

/// A request that the server has yet to answer.
struct Call {
    sent: Instant,
    /// The thread that waits for it, if it may have to wait for the store.
    thread: Option<u32>,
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
    last_id: u64,
    calls: HashMap<u64, Call>,
    pub threads: Threads,
    pub files: HashMap<Ino, File>,
    pub handles: HashMap<Handle, Opened>,
    /// The version of each file that the kernel may have pages of.
    cached: HashMap<Ino, Time>,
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

pub(super) struct Opened {
    pub ino: Ino,
    is_writable: bool,
    /// `None` where reads bypass the page cache.
    pub ahead: Option<Ahead>,
    pub unconfirmed: usize,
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
        Self {
            outbox: Some(outbox),
            last_id: 0,
            calls: HashMap::new(),
            threads,
            files: HashMap::new(),
            handles: HashMap::new(),
            cached: HashMap::new(),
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

    pub fn tell(&self, message: &ToServer) {
        if let Some(outbox) = &self.outbox {
            let _ = outbox.send((encode(message), ()));
        }
    }

    pub fn call(
        &mut self,
        request: Request,
        then: impl FnOnce(&mut Self, Result<Reply, Errno>) + Send + 'static,
    ) -> u64 {
        let id = self.new_id();
        if self.outbox.is_some() {
            self.calls.insert(id, Call { sent: Instant::now(), thread: None, then: Box::new(then) });
            self.tell(&ToServer::Call(id, request));
        } else {
            then(self, Err(Errno::EIO));
        }
        id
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
        match &mut answer {
            Ok(Reply::Attributes(attributes) | Reply::Opened { attributes, .. }) => {
                attributes.lease = attributes.lease.saturating_sub(sent.elapsed());
                self.files.entry(attributes.ino).and_modify(|file| file.learn(attributes));
            }
            Ok(Reply::Absent(lease)) => *lease = lease.saturating_sub(sent.elapsed()),
            _ => {}
        }
        then(self, answer.map_err(Errno::from_i32));
    }

    /// Fails every call, now and later. A process that waits for one cannot even be killed.
    pub fn close(&mut self) {
        self.outbox = None;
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
        let opened = Opened { ino: attributes.ino, is_writable, ahead, unconfirmed: 0, error: None, long_writer: None };
        self.handles.insert(handle, opened);
    }

    /// Whether the kernel's pages of a file are of an older version. The caller has them dropped.
    pub fn has_old_pages(&mut self, attributes: &Attributes) -> bool {
        self.cached.insert(attributes.ino, attributes.changed).is_some_and(|version| version != attributes.changed)
    }

    pub fn release(&mut self, handle: Handle) {
        self.write_calls.remove(&handle);
        if let Some(opened) = self.handles.remove(&handle)
            && let Some(file) = self.files.get_mut(&opened.ino)
        {
            file.handles -= 1;
            file.writable_handles -= usize::from(opened.is_writable);
            if file.handles == 0 {
                self.files.remove(&opened.ino);
            }
        }
        self.call(Request::Release(handle), |_, _| {});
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
