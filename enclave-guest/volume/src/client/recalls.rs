//! Giving a lease back: this node's cache is emptied at once, and the server is answered when the kernel's is too.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use fuser::{INodeNo, Notifier};
use tokio::sync::Notify;

use super::invalidator::Invalidator;
use super::kernel_cache::ATTRIBUTES_ONLY;
use super::link::Link;
use crate::messages::{Ino, Name, Place, ToServer};

/// A name that cannot be dropped is waited for this much longer, since a kernel counts its lifetime in ticks.
const MARGIN: Duration = Duration::from_millis(50);

/// Set by an [`Invalidator`]'s thread.
type IsDone = Arc<AtomicBool>;

struct RecalledName {
    place: Place,
    is_missing: bool,
    /// By then it has run out by itself.
    deadline: Instant,
    /// `None` until the kernel has been asked to drop it.
    is_dropped: Option<IsDone>,
}

struct Recall {
    id: u64,
    ino: Ino,
    /// `None` if the kernel had none.
    are_attributes_dropped: Option<IsDone>,
    names: Vec<RecalledName>,
}

pub(super) struct Recalls {
    open: Vec<Recall>,
    attributes: Invalidator,
    names: Invalidator,
    /// It is time to call [`Self::advance`].
    progress: Arc<Notify>,
}

fn drop_name(notifier: &Notifier, place: &Place, is_missing: bool) -> io::Result<()> {
    let (parent, name) = (INodeNo(place.parent), OsStr::from_bytes(&place.name));
    // Should this node have made the name meanwhile, expiring it does no harm. It would not do for a name that exists,
    // since a lookup that is under way could renew that afterwards. Linux 6.2 has brought it.
    if is_missing && notifier.expire_entry(parent, name).is_ok() {
        return Ok(());
    }
    notifier.inval_entry(parent, name)
}

fn is_done(flag: &IsDone) -> bool {
    flag.load(Ordering::Acquire)
}

impl Recalls {
    pub fn new(attributes: Invalidator, names: Invalidator, progress: Arc<Notify>) -> Self {
        Self { open: Vec::new(), attributes, names, progress }
    }

    pub fn begin(&mut self, link: &mut Link, id: u64, ino: Ino, names: Vec<Name>) {
        link.announce_opens();
        link.cache.forget(ino);

        let drop_attributes = move |notifier: &Notifier| notifier.inval_inode(INodeNo(ino), ATTRIBUTES_ONLY, 0);
        let has_attributes = link.kernel_cache.take_attributes(ino);
        let are_attributes_dropped = has_attributes.then(|| self.start(&self.attributes, drop_attributes));

        let now = Instant::now();
        let in_kernel = |name| {
            let place = Place { parent: ino, name };
            let cached = link.kernel_cache.name(&place)?;
            let deadline = cached.until?.max(now) + MARGIN;
            Some(RecalledName { place, is_missing: cached.is_missing, deadline, is_dropped: None })
        };
        let names = names.into_iter().filter_map(in_kernel).collect();
        self.open.push(Recall { id, ino, are_attributes_dropped, names });
        self.progress.notify_one();
    }

    fn start(&self, thread: &Invalidator, work: impl FnOnce(&Notifier) -> io::Result<()> + Send + 'static) -> IsDone {
        let flag = IsDone::default();
        let (is_done, progress) = (flag.clone(), self.progress.clone());
        thread.run(move |notifier| {
            if let Err(error) = work(notifier) {
                // The volume is unmounted, so nobody can use what the kernel had.
                tracing::debug!("the kernel has dropped nothing for a recall: {error}");
            }
            is_done.store(true, Ordering::Release);
            progress.notify_one();
        });
        flag
    }

    /// Does what has become possible, and answers the recalls that are complete.
    pub fn advance(&mut self, link: &mut Link) {
        for mut recall in std::mem::take(&mut self.open) {
            recall.names.retain_mut(|name| !self.advance_name(link, name));
            if recall.names.is_empty() && recall.are_attributes_dropped.as_ref().is_none_or(is_done) {
                let names_left = link.kernel_cache.names_left(recall.ino);
                link.tell(&ToServer::Recalled { id: recall.id, ino: recall.ino, names_left });
            } else {
                self.open.push(recall);
            }
        }
    }

    /// Returns whether the kernel has lost the name.
    fn advance_name(&self, link: &Link, name: &mut RecalledName) -> bool {
        if name.is_dropped.as_ref().is_some_and(is_done) || Instant::now() >= name.deadline {
            return true;
        }
        // The thread would wait for the directory's lock, where it holds up other names and cannot be killed.
        if name.is_dropped.is_none() && !link.is_waiting_in(name.place.parent) {
            let (place, is_missing) = (name.place.clone(), name.is_missing);
            name.is_dropped = Some(self.start(&self.names, move |notifier| drop_name(notifier, &place, is_missing)));
        }
        false
    }

    /// The next time at which a recalled name runs out.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.open.iter().flat_map(|recall| &recall.names).map(|name| name.deadline).min()
    }
}
