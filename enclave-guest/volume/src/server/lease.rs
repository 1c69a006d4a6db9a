//! How long a node's kernel may believe what it was told about a file or directory.
//!
//! A kernel cannot be made to forget a name while one of its own requests holds the directory, so two nodes that
//! called back each other's leases could deadlock. Leases are short instead, and a change waits them out.

use std::time::Duration;

use tokio::time::Instant;

/// Long enough for a program's imports to share their walks through the same directories.
const LEASE: Duration = Duration::from_millis(100);
/// A kernel counts in ticks, and from when the asking process wakes.
const MARGIN: Duration = Duration::from_millis(50);
/// What was changed within this time is likely to be changed again. Each wait makes that time eight times as long.
const QUIET: Duration = Duration::from_millis(250);
const MAX_WAITS: u32 = 6;

#[derive(Default)]
pub(super) struct Lease {
    /// Its end, and its holder unless there are several.
    held: Option<(Instant, Option<usize>)>,
    /// When, and by which node.
    last_change: Option<(Instant, usize)>,
    waits: u32,
}

impl Lease {
    /// A node that alone fills a directory may keep it, since its kernel sees its own changes.
    pub fn grant(&mut self, node: usize, is_directory: bool) -> Duration {
        let now = Instant::now();
        let is_busy = |(when, by): (Instant, usize)| {
            now < when + QUIET * 8u32.pow(self.waits) && !(is_directory && by == node && self.waits == 0)
        };
        if self.last_change.is_some_and(is_busy) {
            return Duration::ZERO;
        }
        self.held = Some((now + LEASE + MARGIN, self.held_by_others(node, now).is_none().then_some(node)));
        LEASE
    }

    pub fn is_held(&self) -> bool {
        self.held.is_some_and(|(end, _)| Instant::now() < end)
    }

    fn held_by_others(&self, node: usize, now: Instant) -> Option<Instant> {
        self.held.filter(|&(end, holder)| now < end && holder != Some(node)).map(|(end, _)| end)
    }

    /// `node` is about to make a change. Returns how long that must wait, during which no lease is granted.
    pub fn withdraw(&mut self, node: usize) -> Option<Instant> {
        let now = Instant::now();
        self.last_change = Some((now, node));
        let end = self.held_by_others(node, now)?;
        self.waits = MAX_WAITS.min(self.waits + 1);
        Some(end)
    }
}
