//! Writes the end of a burst of short records for a rank that has gone on to compute.

use super::listener::without_signals;
use rustix::io::Errno;
use rustix::net::SendFlags;
use socket2::Socket;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::Duration;

/// Most bursts end in a poll sooner than this, and the rest of a millisecond is left for being scheduled.
const DELAY: Duration = Duration::from_micros(300);
/// A socket that stays full for about a second has a peer that does not read.
const MOST_ATTEMPTS: u32 = 3000;

/// The deferred bytes of one connection.
pub(super) struct DeferredSend {
    socket: Arc<Socket>,
    unsent: Mutex<Unsent>,
}

#[derive(Default)]
struct Unsent {
    bytes: Vec<u8>,
    written: usize,
    /// Whether the writer thread has this connection in its queue.
    is_queued: bool,
}

impl DeferredSend {
    pub(super) fn new(socket: Arc<Socket>) -> Arc<Self> {
        Arc::new(Self { socket, unsent: Mutex::default() })
    }

    /// Returns whether the writer thread will send `bytes`. It refuses once that thread has written something, since
    /// sends that far apart are no burst.
    pub(super) fn add(self: &Arc<Self>, bytes: &[u8]) -> bool {
        let mut unsent = self.unsent();
        if unsent.written > 0 {
            return false;
        }
        unsent.bytes.extend_from_slice(bytes);
        let is_queued = std::mem::replace(&mut unsent.is_queued, true);
        drop(unsent);
        if !is_queued && writer_queue().is_none_or(|queue| queue.send(Arc::downgrade(self)).is_err()) {
            self.unsent().is_queued = false;
            return false;
        }
        true
    }

    /// Takes back all deferred bytes, and returns how many of them were written.
    pub(super) fn recall(&self) -> usize {
        let mut unsent = self.unsent();
        unsent.bytes = Vec::new();
        std::mem::take(&mut unsent.written)
    }

    /// Returns whether to try again. What is left after the last attempt waits for the rank's next poll.
    fn try_write(&self, may_retry: bool) -> bool {
        let unsent = &mut *self.unsent();
        let sent = match &unsent.bytes[unsent.written..] {
            [] => Ok(0),
            rest => rustix::net::send(&self.socket, rest, SendFlags::NOSIGNAL),
        };
        unsent.written += sent.unwrap_or(0);
        let is_full = matches!(sent, Ok(_) | Err(Errno::AGAIN)) && unsent.written < unsent.bytes.len();
        unsent.is_queued = is_full && may_retry;
        unsent.is_queued
    }

    fn unsent(&self) -> MutexGuard<'_, Unsent> {
        self.unsent.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The queue of the writer thread. A process has one such thread, which its first burst starts.
fn writer_queue() -> Option<&'static Sender<Weak<DeferredSend>>> {
    static QUEUE: OnceLock<Option<Sender<Weak<DeferredSend>>>> = OnceLock::new();
    let start = || {
        let ((sender, queue), thread) = (channel(), std::thread::Builder::new().name("sectcp-burst".into()));
        without_signals(|| thread.stack_size(128 << 10).spawn(move || run(&queue))).ok().map(|_| sender)
    };
    QUEUE.get_or_init(start).as_ref()
}

fn run(queue: &Receiver<Weak<DeferredSend>>) {
    shorten_time_slice();
    let mut due = Vec::new();
    loop {
        if due.is_empty() {
            let Ok(first) = queue.recv() else { return };
            due.push((first, 0));
        }
        std::thread::sleep(DELAY);
        due.extend(queue.try_iter().map(|deferred| (deferred, 0)));
        due.retain_mut(|(deferred, attempts)| {
            *attempts += 1;
            deferred.upgrade().is_some_and(|deferred| deferred.try_write(*attempts < MOST_ATTEMPTS))
        });
    }
}

/// From Linux 6.12 on, this lets the thread interrupt a rank on the same core as soon as it wakes.
fn shorten_time_slice() {
    const SIZE: usize = size_of::<libc::sched_attr>();
    // SAFETY: the structure holds integers only, and the kernel touches at most SIZE bytes of it.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, SIZE, 0) == 0 {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
