//! The attestation service, embedded in a launcher or on its own: it admits a job's nodes and signs their roster.

mod admission;
mod verifier;

pub use admission::Step;
pub use verifier::Verifier;
