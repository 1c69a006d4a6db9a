//! Cheap polls while nothing happens. Programs that call `MPI_Test` in their inner loop would otherwise spend most of
//! their time in a system call that finds nothing.

use std::time::Duration;

/// The link backs off only after it has been idle for this long. A wait for an answer is usually over sooner.
const BEGINS_AFTER: Duration = Duration::from_micros(30);
/// The pause between two system calls is the idle time divided by this.
const IDLE_TIME_PER_PAUSE: u32 = 32;
const LONGEST_PAUSE: Duration = Duration::from_micros(4);
/// Bounds the pause where the clock is too coarse to do so.
const MOST_SKIPS: u32 = 64;

/// Decides which polls of an idle link skip their system call.
#[derive(Default)]
pub(crate) struct PollBackoff {
    /// The count of all bytes sent and received, as of the last poll.
    traffic: u64,
    /// When that count last changed.
    idle_since: Duration,
    next_ask: Duration,
    /// The polls that were skipped since the network was last asked.
    skips: u32,
}

impl PollBackoff {
    /// Whether this poll should ask the network.
    #[inline]
    pub(crate) fn should_ask(&mut self, now: Duration, traffic: u64) -> bool {
        if traffic != self.traffic {
            self.traffic = traffic;
            self.idle_since = now;
        } else if now < self.next_ask && self.skips < MOST_SKIPS {
            self.skips += 1;
            return false;
        }
        let idle_time = now.saturating_sub(self.idle_since);
        let pause =
            if idle_time < BEGINS_AFTER { Duration::ZERO } else { LONGEST_PAUSE.min(idle_time / IDLE_TIME_PER_PAUSE) };
        self.next_ask = now + pause;
        self.skips = 0;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polls_are_skipped_only_when_idle_and_never_for_long() {
        let (mut backoff, at) = (PollBackoff::default(), Duration::from_micros);
        assert!((0..30).all(|time| backoff.should_ask(at(time), 0)));
        assert_eq!([1000, 1003, 1004].map(|time| backoff.should_ask(at(time), 0)), [true, false, true]);
        assert!((0..=MOST_SKIPS).any(|_| backoff.should_ask(at(1004), 0)), "a clock that stands still");
        assert!(backoff.should_ask(at(1005), 1) && backoff.should_ask(at(1005), 1));
    }
}
