//! The locks on one file: those of `fcntl`, on ranges of bytes, and those of `flock`.

use std::time::Duration;

use tokio::time::Instant;

use crate::messages::{Handle, Lock};

/// `close` returns before the kernel says that the file's last descriptor is gone, and with it an `flock`. So for this
/// long a lock on a file that was closed may be on its way out.
const RELEASE_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) struct Held {
    pub lock: Lock,
    pub node: usize,
    handle: Handle,
    pub may_go_until: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Locks(Vec<Held>);

impl Held {
    fn has_owner(&self, node: usize, lock: &Lock) -> bool {
        (self.node, self.lock.owner, self.lock.is_flock) == (node, lock.owner, lock.is_flock)
    }

    fn overlaps(&self, lock: &Lock) -> bool {
        self.lock.is_flock == lock.is_flock && self.lock.first <= lock.last && lock.first <= self.lock.last
    }
}

impl Locks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_holder_other_than(&self, node: usize) -> bool {
        self.0.iter().any(|held| held.node != node)
    }

    pub fn conflict(&self, node: usize, lock: &Lock) -> Option<Held> {
        let excludes = |held: &Held| lock.kind != libc::F_UNLCK && [held.lock.kind, lock.kind].contains(&libc::F_WRLCK);
        self.0.iter().find(|held| held.overlaps(lock) && !held.has_owner(node, lock) && excludes(held)).copied()
    }

    /// Replaces what the owner has in that range. Returns whether it had anything there.
    pub fn set(&mut self, node: usize, handle: Handle, lock: Lock) -> bool {
        let replaced: Vec<_> =
            self.0.extract_if(.., |held| held.has_owner(node, &lock) && held.overlaps(&lock)).collect();
        for held in &replaced {
            if held.lock.first < lock.first {
                self.0.push(Held { lock: Lock { last: lock.first - 1, ..held.lock }, ..*held });
            }
            if held.lock.last > lock.last {
                self.0.push(Held { lock: Lock { first: lock.last + 1, ..held.lock }, ..*held });
            }
        }
        self.0.extend((lock.kind != libc::F_UNLCK).then_some(Held { lock, node, handle, may_go_until: None }));
        !replaced.is_empty()
    }

    /// A process loses its byte-range locks when it closes any descriptor of the file.
    pub fn close(&mut self, node: usize, handle: Handle, owner: u64) {
        self.0.retain(|held| (held.node, held.lock.owner, held.lock.is_flock) != (node, owner, false));
        for held in self.0.iter_mut().filter(|held| (held.node, held.handle) == (node, handle)) {
            held.may_go_until = Some(Instant::now() + RELEASE_DELAY);
        }
    }

    pub fn release(&mut self, node: usize, handle: Handle) {
        self.0.retain(|held| (held.node, held.handle) != (node, handle));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unlocking_the_middle_keeps_both_ends_and_owners_are_told_apart_by_node() {
        let lock = |kind, first, last| Lock { kind, is_flock: false, owner: 7, pid: 1, first, last };
        let mut locks = Locks::default();
        locks.set(0, 1, lock(libc::F_WRLCK, 0, 99));
        locks.set(0, 1, lock(libc::F_UNLCK, 10, 19));
        locks.set(0, 1, lock(libc::F_RDLCK, 50, 59));
        let is_free = |node, lock| locks.conflict(node, &lock).is_none();
        let bytes = [9, 10, 19, 20, 55, 99, 100];
        assert_eq!(
            bytes.map(|at| is_free(1, lock(libc::F_RDLCK, at, at))),
            [false, true, true, false, true, false, true]
        );
        assert!(!is_free(1, lock(libc::F_WRLCK, 55, 55)) && is_free(0, lock(libc::F_WRLCK, 0, 99)));
        assert!(is_free(1, Lock { is_flock: true, ..lock(libc::F_WRLCK, 0, 99) }));
        locks.close(0, 2, 7);
        assert!(locks.is_empty());
    }
}
