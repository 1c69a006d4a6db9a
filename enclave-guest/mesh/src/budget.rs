//! The memory that the backlogs of all of a node's peers share.
//!
//! It is divided as a switch divides its buffer, by a dynamic threshold: the less is free, the less each peer may have.
//! So one busy peer gets most of it, and many busy peers get even parts.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The most memory that all backlogs take, but for each peer's reserve.
///
/// A loss is costly after an outage. TCP then takes the outage for the round-trip time, and may wait as long again
/// before it resends. So one peer's part has room for all that 16 sockets at full speed can have on their way.
pub const NODE_BACKLOG_LIMIT: usize = 128 << 20;
/// A peer may have this many times the memory that is free.
const THRESHOLD_FACTOR: usize = 4;
/// A peer may always have this much, so that those who have fallen silent cannot cut the others off.
pub(crate) const PEER_RESERVE: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct Budget {
    used: Arc<AtomicUsize>,
}

impl Budget {
    pub fn share(&self) -> Share {
        Share { used_by_all: self.used.clone(), used: 0 }
    }
}

/// What one peer has of the budget. Dropping it gives that back.
pub(crate) struct Share {
    used_by_all: Arc<AtomicUsize>,
    used: usize,
}

impl Share {
    /// Returns whether the peer may have `bytes` more.
    pub fn try_take(&mut self, bytes: usize) -> bool {
        let wanted = self.used + bytes;
        let take = |used_by_all: usize| {
            let free = NODE_BACKLOG_LIMIT.saturating_sub(used_by_all + bytes);
            let threshold = PEER_RESERVE.max(THRESHOLD_FACTOR * free);
            (wanted <= threshold).then_some(used_by_all + bytes)
        };
        let is_granted = self.used_by_all.fetch_update(Relaxed, Relaxed, take).is_ok();
        if is_granted {
            self.used = wanted;
        }
        is_granted
    }

    pub fn give_back(&mut self, bytes: usize) {
        self.used -= bytes;
        self.used_by_all.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.give_back(self.used);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_all(share: &mut Share) {
        while share.try_take(64 << 10) {}
    }

    #[test]
    fn each_peer_gets_its_reserve_and_all_together_no_more_than_that_beyond_the_limit() {
        let budget = Budget::default();
        let mut shares = Vec::from_iter((0..256).map(|_| budget.share()));
        shares.iter_mut().for_each(take_all);
        assert!(shares.iter().all(|share| share.used >= PEER_RESERVE));
        let beyond_reserves: usize = shares.iter().map(|share| share.used - PEER_RESERVE).sum();
        assert!(beyond_reserves <= NODE_BACKLOG_LIMIT);
    }

    #[test]
    fn what_a_peer_had_is_free_again_once_it_is_gone() {
        let budget = Budget::default();
        let [mut first, mut second] = [budget.share(), budget.share()];
        take_all(&mut first);
        let had = first.used;
        assert!(!second.try_take(had));
        drop(first);
        assert!(second.try_take(had));
    }
}
