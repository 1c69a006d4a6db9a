//! The settings and fixed limits of a link.

use secmpi_wire::record::{MAX_BODY, MAX_EPOCH};
use std::time::Duration;

/// Gets and flushes that one side may have unanswered. Part of the protocol.
pub(crate) const MAX_UNANSWERED: usize = 256;
/// Connections that have not yet proved a key.
pub(crate) const MAX_STRANGERS: usize = 128;
/// The polling time that a stranger gets to make its call, and the least while others wait for its place.
pub(crate) const SILENCE_TIME: Duration = Duration::from_secs(10);
pub(crate) const SILENCE_TIME_IN_A_CROWD: Duration = Duration::from_millis(100);
/// The same to finish its handshake. The caller may be a rank that polls only now and then.
pub(crate) const HANDSHAKE_TIME: Duration = Duration::from_secs(3600);
pub(crate) const HANDSHAKE_TIME_IN_A_CROWD: Duration = Duration::from_secs(1);
/// Handshakes that are under way at once in each role. One that has taken [`TURN_TIME`] no longer counts, since its
/// peer may have gone on to compute.
pub(crate) const HANDSHAKES_AT_ONCE: usize = 8;
pub(crate) const TURN_TIME: Duration = Duration::from_millis(150);
/// Calls that one poll makes. Between polls, the calls of others arrive and make some of ours needless.
pub(crate) const CALLS_PER_POLL: usize = 8;
/// How long we do not dial a peer because somebody calls in its name.
pub(crate) const YIELDING_TIME: Duration = Duration::from_secs(2);
/// How long one of two crossing streams waits for the handshake on the other, which may lead to somebody else.
pub(crate) const CROSSING_TIME: Duration = Duration::from_secs(60);
/// The most that one gap between two polls counts: a rank that computes has not been waiting.
pub(crate) const LONGEST_GAP: Duration = Duration::from_millis(100);
/// Bytes that one connection may move each way in one poll, before the others have their turn.
pub(crate) const TURN: usize = 1 << 20;
/// How often the time limits of handshakes are looked at, and how often those of connections.
pub(crate) const TICK: Duration = Duration::from_millis(10);
pub(crate) const SWEEP: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The longest body of the records that carry puts and gets, at most [`MAX_BODY`].
    pub record_size: usize,
    /// Bytes under one key.
    pub ratchet_bytes: u64,
    /// Short operations that go out one by one between two polls. Later ones go out together, in the next poll or
    /// within a millisecond.
    pub burst: u32,
    /// Threads that seal records of long transfers beside the caller's.
    pub sealing_threads: usize,
    /// The longest outage that is waited out. While a peer is dialled, only polling time counts.
    pub timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            record_size: MAX_BODY / 2,
            ratchet_bytes: MAX_EPOCH / 4,
            burst: 16,
            sealing_threads: 0,
            timeout: Duration::from_secs(20),
        }
    }
}
