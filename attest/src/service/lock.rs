//! Locks that outlive a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Every update under these locks is a single step, so a panic in one request leaves the data fit for the next.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
