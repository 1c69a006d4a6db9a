//! When a carrier that has found no work polls again, and when it sleeps.
//!
//! Polling answers soonest on a core of its own. On a core that it shares with a busy rank, a carrier that polls gets
//! a turn only every few milliseconds, whereas one that sleeps runs as soon as it is woken.

use std::time::{Duration, Instant};

/// How long the carrier goes on polling after its last work.
const POLLING_TIME: Duration = Duration::from_micros(200);
/// A yield that takes this long has let another process run for a whole turn.
const SLOW_YIELD: Duration = Duration::from_micros(500);
/// After such a yield, the carrier sleeps whenever it has no work, for this long.
const CROWDED_TIME: Duration = Duration::from_millis(250);

pub(crate) struct IdlePolicy {
    last_work: Instant,
    crowded_until: Instant,
}

impl IdlePolicy {
    pub fn new(now: Instant) -> Self {
        Self { last_work: now, crowded_until: now }
    }

    pub fn note_work(&mut self, now: Instant) {
        self.last_work = now;
    }

    /// Call this after a poll that found nothing. Unless it is time to sleep, it offers the core to others.
    pub fn should_sleep(&mut self, now: Instant) -> bool {
        if now < self.crowded_until || now - self.last_work >= POLLING_TIME {
            return true;
        }
        std::thread::yield_now();
        if now.elapsed() >= SLOW_YIELD {
            self.crowded_until = now + CROWDED_TIME;
        }
        false
    }
}

/// From Linux 6.12 on, a short time slice lets the carrier interrupt a rank on the same core as soon as it wakes.
pub(crate) fn shorten_time_slice() {
    const SIZE: usize = size_of::<libc::sched_attr>();
    const NANOSECONDS: u64 = 100_000;
    // SAFETY: the structure holds integers only, and the kernel touches at most SIZE bytes of it.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, SIZE, 0) == 0 {
            attributes.sched_runtime = NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
