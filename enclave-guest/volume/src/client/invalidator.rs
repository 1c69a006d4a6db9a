//! A thread that tells the kernel to drop something from its caches.
//!
//! The kernel may block such a call until one of its own requests has been answered. So no thread that answers
//! requests may make one, and calls that wait for different things do not share a thread.

use std::io;
use std::sync::mpsc;

use fuser::Notifier;

type Invalidation = Box<dyn FnOnce(&Notifier) + Send>;

#[derive(Clone)]
pub(super) struct Invalidator(mpsc::Sender<Invalidation>);

/// Does the work of an [`Invalidator`], in the order in which it was asked.
pub(super) struct Worker(mpsc::Receiver<Invalidation>);

impl Invalidator {
    pub fn new() -> (Self, Worker) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), Worker(receiver))
    }

    pub fn run(&self, invalidation: impl FnOnce(&Notifier) + Send + 'static) {
        if self.0.send(Box::new(invalidation)).is_err() {
            tracing::error!("a thread that empties the kernel's caches of the volume has ended");
        }
    }
}

impl Worker {
    /// The thread ends with the last [`Invalidator`].
    pub fn start(self, name: &str, notifier: Notifier) -> io::Result<()> {
        let work = move || self.0.into_iter().for_each(|invalidation| invalidation(&notifier));
        std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
    }
}
