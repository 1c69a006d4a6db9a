//! Making the kernel write back and drop its pages of a file.
//!
//! That blocks until the server has taken the dirty pages, so it has a thread of its own.

use std::io;
use std::ops::Range;
use std::sync::mpsc;

use fuser::{INodeNo, Notifier};

use crate::messages::Ino;

struct Invalidation {
    ino: Ino,
    /// `None` means all of the file.
    bytes: Option<Range<u64>>,
    then: Box<dyn FnOnce() + Send>,
}

#[derive(Clone)]
pub(super) struct PageCache(mpsc::Sender<Invalidation>);

/// Does the work of a [`PageCache`], in the order in which it was asked.
pub(super) struct Worker(mpsc::Receiver<Invalidation>);

impl PageCache {
    pub fn new() -> (Self, Worker) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), Worker(receiver))
    }

    /// Calls `then` on another thread once the pages are gone.
    pub fn drop_pages(&self, ino: Ino, bytes: Option<Range<u64>>, then: impl FnOnce() + Send + 'static) {
        if self.0.send(Invalidation { ino, bytes, then: Box::new(then) }).is_err() {
            tracing::error!("the thread that drops the volume's cached pages has ended");
        }
    }
}

impl Worker {
    /// The thread ends with the last [`PageCache`].
    pub fn start(self, notifier: Notifier) -> io::Result<()> {
        let work = move || {
            for Invalidation { ino, bytes, then } in self.0 {
                // To the kernel, a length of 0 means up to the end.
                let Range { start, end } = bytes.unwrap_or(0..0);
                if let Err(error) = notifier.inval_inode(INodeNo(ino), start as i64, (end - start) as i64) {
                    // The kernel has forgotten the file or unmounted the volume, so it has no pages either.
                    tracing::debug!("no pages of inode {ino} were dropped: {error}");
                }
                then();
            }
        };
        std::thread::Builder::new().name("secmpi-pages".into()).spawn(work).map(drop)
    }
}
