//! Attestation: an [`Attester`] collects a node's evidence, and a `Verifier` appraises it against a [`Policy`].
//!
//! The two exchange opaque messages, which the caller carries. Appraisal does no I/O and is given the time, so the
//! [`Record`] of one can be checked again offline.
#![forbid(unsafe_code)]
#![cfg_attr(not(all(feature = "service", feature = "tpm")), allow(dead_code, unused_imports))]

mod appraise;
mod bytes;
mod collect;
mod error;
mod evidence;
mod files;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod hafnium;
mod keys;
mod policy;
mod record;
#[cfg(feature = "service")]
mod saved;
#[cfg(feature = "service")]
mod service;
mod session;
mod snp;
#[cfg(any(test, debug_assertions))]
#[doc(hidden)]
pub mod synthetic;
#[cfg(all(test, feature = "service", feature = "tpm"))]
mod tests;
mod time;
mod tpm;
#[cfg(feature = "service")]
mod vendor;
mod versioned;
mod x509;

pub use collect::Attester;
pub use error::{Check, Error, Refusal, Result};
pub use evidence::{MAX_MESSAGE, Request, Response};
pub use files::home;
pub use hafnium::{HafniumAttester, HafniumBoot};
pub use keys::owner_key;
pub use policy::{Covers, Draft, Image, Policy};
pub use record::Record;
#[cfg(feature = "service")]
pub use saved::{Finding, Inspection, Saved, SavedQuote};
#[cfg(feature = "service")]
pub use service::{AuditSummary, Service, ServiceFiles, Step, Survey, Verifier, check_audit_log};
pub use session::{Session, Start, owners_digest};
pub use snp::{Product, Tcb};
pub use time::Time;
#[cfg(feature = "service")]
pub use vendor::Bundle;
pub use versioned::{VersionedError, versioned_toml};
