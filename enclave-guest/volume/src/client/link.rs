//! Calls to the server, and what a node knows of its open files.
//!
//! All of it is behind one lock. Requests leave in the order in which the kernel made them, and each answer is acted on
//! before the next is read, so nothing here is ever older than an answer that the kernel has.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use fuser::{Errno, LockOwner, ReplyWrite};
use secmpi_proto::frame::encode;
use tokio::sync::mpsc::UnboundedSender;

use super::ahead::Ahead;
use crate::messages::{Answer, Attributes, Handle, Ino, Reply, Request, Time, ToClient, ToServer};

/// The most bytes of writes that were answered early and that the server has not confirmed.
const MAX_BEHIND: usize = 8 << 20;
/// What a write costs beyond its bytes.
const OVERHEAD: usize = 256;

type Then = Box<dyn FnOnce(&mut Link, Result<Reply, Errno>) + Send>;

/// A thread, and its process.
type Writer = (u32, Option<LockOwner>);

pub(super) struct Link {
    /// `None` once the server is gone.
    outbox: Option<UnboundedSender<(Vec<u8>, ())>>,
    last_id: u64,
    calls: HashMap<u64, (Instant, Then)>,
    pub files: HashMap<Ino, File>,
    pub handles: HashMap<Handle, Opened>,
    /// The version of each file that the kernel may have pages of.
    cached: HashMap<Ino, Time>,
    behind: usize,
    /// Writes that are answered once there is less `behind`.
    held_back: VecDeque<(ReplyWrite, u32)>,
}

#[derive(Default)]
pub(super) struct File {
    handles: usize,
    pub version: Time,
    pub size: u64,
    is_alone: bool,
    pub has_locked: bool,
}

pub(super) struct Opened {
    pub ino: Ino,
    /// `None` where reads bypass the page cache.
    pub ahead: Option<Ahead>,
    pub unconfirmed: usize,
    /// Of a write that was answered early. It stays, since the file has a gap.
    pub error: Option<Errno>,
    /// Of a write that may have more pieces.
    pub writer: Option<Writer>,
}

pub(super) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

impl Link {
    pub fn new(outbox: UnboundedSender<(Vec<u8>, ())>) -> Self {
        let (calls, files, handles, cached, held_back) = Default::default();
        Self { outbox: Some(outbox), last_id: 0, calls, files, handles, cached, behind: 0, held_back }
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
            self.calls.insert(id, (Instant::now(), Box::new(then)));
            self.tell(&ToServer::Call(id, request));
        } else {
            then(self, Err(Errno::EIO));
        }
        id
    }

    pub fn receive(&mut self, message: ToClient) {
        match message {
            ToClient::Answer(id, answer) => self.answer(id, answer),
            ToClient::Share(ino) => {
                self.files.entry(ino).and_modify(|file| file.is_alone = false);
                self.tell(&ToServer::Shared(ino));
            }
        }
    }

    fn answer(&mut self, id: u64, mut answer: Answer) {
        let Some((sent, then)) = self.calls.remove(&id) else { return };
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
        std::mem::take(&mut self.calls).into_values().for_each(|(_, then)| then(self, Err(Errno::EIO)));
    }

    pub fn opened(&mut self, handle: Handle, attributes: &Attributes, is_alone: bool, is_cached: bool) {
        let file = self.files.entry(attributes.ino).or_default();
        (file.handles, file.is_alone) = (file.handles + 1, is_alone);
        file.learn(attributes);
        let ahead = is_cached.then(Ahead::default);
        self.handles.insert(handle, Opened { ino: attributes.ino, ahead, unconfirmed: 0, error: None, writer: None });
    }

    /// Whether the kernel's pages of a file are of an older version. The caller has them dropped.
    pub fn has_old_pages(&mut self, attributes: &Attributes) -> bool {
        self.cached.insert(attributes.ino, attributes.changed).is_some_and(|version| version != attributes.changed)
    }

    pub fn release(&mut self, handle: Handle) {
        if let Some(Opened { ino, .. }) = self.handles.remove(&handle)
            && self.files.entry(ino).and_modify(|file| file.handles -= 1).or_default().handles == 0
        {
            self.files.remove(&ino);
        }
        self.call(Request::Release(handle), |_, _| {});
    }

    pub fn error_of(&self, handle: Handle) -> Result<(), Errno> {
        self.handles.get(&handle).and_then(|opened| opened.error).map_or(Ok(()), Err)
    }

    /// Has the handle's unfinished write taken back, if `is_killed` says so of its writer. Returns that thread.
    pub fn abandon_if(&mut self, handle: Handle, is_killed: impl FnOnce(Writer) -> bool) -> Option<u32> {
        let (thread, _) = self.handles.get_mut(&handle)?.writer.take_if(|writer| is_killed(*writer))?;
        self.call(Request::Abandon(handle), |_, _| {});
        Some(thread)
    }

    pub fn write(&mut self, handle: Handle, offset: Option<u64>, data: &[u8], reply: ReplyWrite) {
        let Some(opened) = self.handles.get_mut(&handle) else { return reply.error(Errno::EBADF) };
        if let Some(error) = opened.error {
            return reply.error(error);
        }
        let (length, cost) = (data.len() as u32, data.len() + OVERHEAD);
        let request = Request::Write { handle, offset, data: data.to_vec().into() };
        if !self.files.get(&opened.ino).is_some_and(|file| file.is_alone) {
            self.call(request, move |_, answer| match answer {
                Ok(_) => reply.written(length),
                Err(error) => reply.error(error),
            });
            return;
        }
        opened.unconfirmed += 1;
        self.behind += cost;
        if self.behind <= MAX_BEHIND {
            reply.written(length)
        } else {
            self.held_back.push_back((reply, length))
        }
        self.call(request, move |link, answer| {
            if let Some(opened) = link.handles.get_mut(&handle) {
                (opened.unconfirmed, opened.error) = (opened.unconfirmed - 1, opened.error.or(answer.err()));
            }
            link.behind -= cost;
            if link.behind <= MAX_BEHIND {
                link.held_back.drain(..).for_each(|(reply, length)| reply.written(length));
            }
        });
    }
}

impl File {
    fn learn(&mut self, attributes: &Attributes) {
        (self.version, self.size) = (attributes.changed, attributes.size);
    }
}
