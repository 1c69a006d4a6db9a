//! A link's time, which advances only when the link is polled.

use crate::backoff::PollBackoff;
use std::time::Duration;

#[derive(Default)]
pub(crate) struct Clock {
    /// The network's time at the last poll.
    pub(crate) last_poll: Duration,
    /// Time spent polling, which all time limits count in.
    pub(crate) polled: Duration,
    pub(crate) backoff: PollBackoff,
    pub(crate) next_tick: Duration,
    pub(crate) next_sweep: Duration,
}
