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
const MOST_VISITS: u32 = 3000;

/// The deferred bytes of one connection.
pub(super) struct Parcel {
    socket: Arc<Socket>,
    content: Mutex<Content>,
}

#[derive(Default)]
struct Content {
    bytes: Vec<u8>,
    written: usize,
    /// Whether the courier is on its way.
    is_ordered: bool,
}

impl Parcel {
    pub(super) fn new(socket: Arc<Socket>) -> Arc<Self> {
        Arc::new(Self { socket, content: Mutex::default() })
    }

    /// Refuses once the courier has been, since sends that far apart are no burst.
    pub(super) fn add(self: &Arc<Self>, bytes: &[u8]) -> bool {
        let mut content = self.content();
        if content.written > 0 {
            return false;
        }
        content.bytes.extend_from_slice(bytes);
        let is_ordered = std::mem::replace(&mut content.is_ordered, true);
        drop(content);
        if !is_ordered && courier().is_none_or(|courier| courier.send(Arc::downgrade(self)).is_err()) {
            self.content().is_ordered = false;
            return false;
        }
        true
    }

    /// Empties the parcel, and returns how much of it was written.
    pub(super) fn recall(&self) -> usize {
        let mut content = self.content();
        content.bytes = Vec::new();
        std::mem::take(&mut content.written)
    }

    /// Returns whether to come again. What is left after that waits for the rank's next poll.
    fn deliver(&self, may_return: bool) -> bool {
        let content = &mut *self.content();
        let sent = match &content.bytes[content.written..] {
            [] => Ok(0),
            rest => rustix::net::send(&self.socket, rest, SendFlags::NOSIGNAL),
        };
        content.written += sent.unwrap_or(0);
        let is_full = matches!(sent, Ok(_) | Err(Errno::AGAIN)) && content.written < content.bytes.len();
        content.is_ordered = is_full && may_return;
        content.is_ordered
    }

    fn content(&self) -> MutexGuard<'_, Content> {
        self.content.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One thread for the process, started by its first burst.
fn courier() -> Option<&'static Sender<Weak<Parcel>>> {
    static COURIER: OnceLock<Option<Sender<Weak<Parcel>>>> = OnceLock::new();
    let start = || {
        let ((sender, orders), thread) = (channel(), std::thread::Builder::new().name("sectcp-burst".into()));
        without_signals(|| thread.stack_size(128 << 10).spawn(move || run(&orders))).ok().map(|_| sender)
    };
    COURIER.get_or_init(start).as_ref()
}

fn run(orders: &Receiver<Weak<Parcel>>) {
    shorten_time_slice();
    let mut due = Vec::new();
    loop {
        if due.is_empty() {
            let Ok(first) = orders.recv() else { return };
            due.push((first, 0));
        }
        std::thread::sleep(DELAY);
        due.extend(orders.try_iter().map(|parcel| (parcel, 0)));
        due.retain_mut(|(parcel, visits)| {
            *visits += 1;
            parcel.upgrade().is_some_and(|parcel| parcel.deliver(*visits < MOST_VISITS))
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
