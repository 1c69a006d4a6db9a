//! Making the kernel write back and drop its pages of a file. That blocks until the server has taken the dirty pages.

use std::ops::Range;

use fuser::INodeNo;

use super::invalidator::Invalidator;
use crate::messages::Ino;

#[derive(Clone)]
pub(super) struct PageCache(pub Invalidator);

impl PageCache {
    /// Calls `then` on another thread once the pages are gone. Without `bytes`, that is all of the file's.
    pub fn drop_pages(&self, ino: Ino, bytes: Option<Range<u64>>, then: impl FnOnce() + Send + 'static) {
        self.0.run(move |notifier| {
            // To the kernel, a length of 0 means up to the end.
            let Range { start, end } = bytes.unwrap_or(0..0);
            if let Err(error) = notifier.inval_inode(INodeNo(ino), start as i64, (end - start) as i64) {
                // The kernel has forgotten the file or unmounted the volume, so it has no pages either.
                tracing::debug!("no pages of inode {ino} were dropped: {error}");
            }
            then();
        });
    }
}
