//! Cheap polls while nothing happens. Programs that call `MPI_Test` in their inner loop would otherwise spend most of
//! their time in a system call that finds nothing.

use std::time::Duration;

/// A wait for an answer is usually over before this, and is never slowed.
const BEGINS_AFTER: Duration = Duration::from_micros(30);
/// In a lull the network is asked again after this share of the lull so far, and at the latest after these limits.
const SHARE: u32 = 32;
const LONGEST_PAUSE: Duration = Duration::from_micros(4);
const MOST_SKIPS: u32 = 64;

#[derive(Default)]
pub(crate) struct Lull {
    /// A count of all traffic, and when it last changed.
    traffic: u64,
    since: Duration,
    next_ask: Duration,
    skips: u32,
}

impl Lull {
    /// Whether this poll should ask the network.
    #[inline]
    pub(crate) fn should_ask(&mut self, now: Duration, traffic: u64) -> bool {
        if traffic != self.traffic {
            (self.traffic, self.since) = (traffic, now);
        } else if now < self.next_ask && self.skips < MOST_SKIPS {
            self.skips += 1;
            return false;
        }
        let lull = now.saturating_sub(self.since);
        self.next_ask = if lull < BEGINS_AFTER { now } else { now + LONGEST_PAUSE.min(lull / SHARE) };
        self.skips = 0;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polls_are_skipped_only_in_a_lull_and_never_for_long() {
        let (mut lull, at) = (Lull::default(), Duration::from_micros);
        assert!((0..30).all(|time| lull.should_ask(at(time), 0)));
        assert_eq!([1000, 1003, 1004].map(|time| lull.should_ask(at(time), 0)), [true, false, true]);
        assert!((0..=MOST_SKIPS).any(|_| lull.should_ask(at(1004), 0)), "a clock that stands still");
        assert!(lull.should_ask(at(1005), 1) && lull.should_ask(at(1005), 1));
    }
}
