//! The system calls that a rank has beside Linux's. Each takes a buffer and its length, and fails with an `errno`.

/// Fills the buffer with the rank's `Grant`, its inboxes, the address of its traffic counter and the 32 bytes of its
/// node's key, in that order. Gives their length; if that is more than the buffer's, it was left alone.
pub const GRANT: u64 = 0x5300;
/// Takes a `Report`.
pub const REPORT: u64 = 0x5301;
/// Takes a mailbox frame.
pub const SEND: u64 = 0x5302;
/// Gives a mailbox frame's length, or `EAGAIN`.
pub const RECEIVE: u64 = 0x5303;
/// Sleeps until a frame or a tick.
pub const WAIT: u64 = 0x5304;
/// Takes this rank's entry for an exchange among all.
pub const OFFER: u64 = 0x5305;
/// As [`GRANT`], with every rank's entry, or `EAGAIN`.
pub const COLLECT: u64 = 0x5306;
/// Given a neighbour's number in place of a buffer, and the handle of its inbox, gives the address of that ring.
pub const OUTBOX: u64 = 0x5307;

/// The pages of a ring between two VMs that own cores.
pub const RING_PAGES: usize = 65;

/// A ring into which a neighbour on the same node may write.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Inbox {
    pub vm: u16,
    /// In the rank's memory.
    pub address: u64,
    /// Hafnium's, with which the neighbour gets the ring.
    pub handle: u64,
}
