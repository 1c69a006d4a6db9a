//! The attestation service, embedded in a launcher or on its own: it admits a job's nodes and signs their roster.

pub(crate) mod admission;
pub(crate) mod audit;
mod backend;
pub(crate) mod bundle;
pub(crate) mod capture;
mod client;
pub(crate) mod fetch;
mod limits;
mod listener;
mod lock;
pub(crate) mod mandate;
mod metrics;
mod monitor;
mod protocol;
pub(crate) mod saved;
pub(crate) mod server;
pub(crate) mod survey;
pub(crate) mod vendor;
pub(crate) mod verifier;
