//! Bounds on the rate and the number of things that are done at once.

use crate::service::lock::lock;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Instant;

/// How many seconds' worth of calls may come at once.
const BURST_SECONDS: f64 = 10.0;

/// A token bucket.
pub(super) struct Rate {
    per_second: f64,
    tokens: f64,
    counted: Instant,
}

impl Rate {
    pub fn new(per_second: u32, now: Instant) -> Self {
        Self { per_second: per_second.into(), tokens: f64::from(per_second) * BURST_SECONDS, counted: now }
    }

    pub fn admit(&mut self, now: Instant) -> bool {
        let earned = now.saturating_duration_since(self.counted).as_secs_f64() * self.per_second;
        self.tokens = (self.tokens + earned).min(self.per_second * BURST_SECONDS);
        self.counted = self.counted.max(now);
        let admitted = self.tokens >= 1.0;
        self.tokens -= f64::from(u8::from(admitted));
        admitted
    }
}

/// A counting semaphore.
pub(super) struct Slots {
    free: Mutex<usize>,
    freed: Condvar,
}

pub(super) struct Slot<'a>(&'a Slots);

impl Slots {
    pub fn new(count: usize) -> Self {
        Self { free: Mutex::new(count), freed: Condvar::new() }
    }

    pub fn wait(&self) -> Slot<'_> {
        *self.freed.wait_while(lock(&self.free), |free| *free == 0).unwrap_or_else(PoisonError::into_inner) -= 1;
        Slot(self)
    }

    pub fn try_take(&self) -> Option<Slot<'_>> {
        let mut free = lock(&self.free);
        *free = free.checked_sub(1)?;
        Some(Slot(self))
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        *lock(&self.0.free) += 1;
        self.0.freed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn a_rate_admits_a_burst_and_then_its_share_of_each_second() {
        let start = Instant::now();
        let mut rate = Rate::new(3, start);
        let mut admitted = |seconds| (0..100).filter(|_| rate.admit(start + Duration::from_secs(seconds))).count();
        assert_eq!([admitted(0), admitted(0), admitted(2), admitted(1000)], [30, 0, 6, 30]);
    }

    #[test]
    fn a_slot_is_free_again_once_dropped() {
        let slots = Slots::new(1);
        let slot = slots.wait();
        assert!(slots.try_take().is_none());
        drop(slot);
        assert!(slots.try_take().is_some());
    }
}
