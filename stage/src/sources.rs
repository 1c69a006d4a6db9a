//! Who sends to whom, when the same data must reach many nodes and each that has it can pass it on.

use std::collections::VecDeque;

use tokio::sync::watch;

/// The nodes that have the data. Each sends to one other at a time.
#[derive(Clone)]
pub struct Sources<S>(watch::Sender<Pool<S>>);

struct Pool<S> {
    free: VecDeque<S>,
    /// The transfers that are under way, each of which should end with another source.
    leases: usize,
}

/// The right to be sent the data by one source, or by the owner. Dropping it frees the source.
pub struct Lease<S: Clone + PartialEq> {
    sources: Sources<S>,
    source: Option<S>,
    is_held: bool,
}

impl<S> Default for Sources<S> {
    fn default() -> Self {
        Self(watch::Sender::new(Pool { free: VecDeque::new(), leases: 0 }))
    }
}

impl<S: Clone + PartialEq> Sources<S> {
    /// A node that has received the data is added before its lease is dropped. Otherwise the owner would send again.
    pub fn add(&self, source: S) {
        self.0.send_modify(|pool| pool.free.push_back(source));
    }

    /// Waits for a free source. It is the owner's turn only if there is none, and none can come.
    pub async fn take(&self) -> Lease<S> {
        let mut changes = self.0.subscribe();
        loop {
            let mut lease = None;
            self.0.send_if_modified(|pool| {
                if !pool.free.is_empty() || pool.leases == 0 {
                    pool.leases += 1;
                    lease = Some(Lease { sources: self.clone(), source: pool.free.pop_front(), is_held: true });
                }
                // Nobody else waits for there to be fewer.
                false
            });
            match lease {
                Some(lease) => return lease,
                None => changes.changed().await.expect("this holds the sender"),
            }
        }
    }
}

impl<S: Clone + PartialEq> Lease<S> {
    /// `None` stands for the owner.
    pub fn source(&self) -> Option<&S> {
        self.source.as_ref()
    }

    /// Lets another node have the source, although this transfer may go on.
    pub fn release(&mut self) {
        if std::mem::take(&mut self.is_held) {
            self.sources.0.send_modify(|pool| {
                pool.leases -= 1;
                pool.free.extend(self.source.clone());
            });
        }
    }

    /// The source has failed, and nobody gets it again.
    pub fn retire(&mut self) {
        let failed = self.source.take();
        self.sources.0.send_modify(|pool| pool.free.retain(|source| Some(source) != failed.as_ref()));
        self.release();
    }
}

impl<S: Clone + PartialEq> Drop for Lease<S> {
    fn drop(&mut self) {
        self.release();
    }
}
