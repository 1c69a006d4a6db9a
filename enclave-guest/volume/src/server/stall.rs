//! Why a request could not be done at once.

use secmpi_store::Chunk;
use tokio::time::Instant;

use crate::messages::Ino;

/// A request changes nothing unless it can do all, so it may be tried again, and no snapshot sees half of it.
pub(super) enum Stall {
    /// With this `errno`, for good.
    Refused(i32),
    /// It could lose data. It gets this `errno`, and the job fails with this message.
    Unsafe(i32, String),
    /// This directory is still only in the store.
    Listing(Ino),
    /// This file's chunk is not in the cache.
    Chunk(Ino, Chunk),
    /// Another node has a lease.
    Lease(Instant),
    /// Another node has a lock, or writes alone. It is worth asking again at that time too.
    Others(Option<Instant>),
    /// Too much waits to be stored.
    Room,
}

pub(super) type Attempt<T> = Result<T, Stall>;

pub(super) fn require(condition: bool, errno: i32) -> Attempt<()> {
    if condition { Ok(()) } else { Err(Stall::Refused(errno)) }
}
