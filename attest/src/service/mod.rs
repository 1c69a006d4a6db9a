//! The attestation service, embedded in a launcher or on its own: it admits a job's nodes and signs their roster.

mod admission;
mod audit;
mod client;
mod limits;
mod listener;
mod metrics;
mod protocol;
mod server;
mod survey;
mod verifier;

pub use admission::Step;
pub use audit::{AuditSummary, check_audit_log};
pub use server::{Service, ServiceFiles};
pub use survey::Survey;
pub use verifier::Verifier;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Every update under these locks is a single step, so a panic in one request leaves the data fit for the next.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
