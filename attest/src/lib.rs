//! Attestation: an [`Attester`] collects a node's evidence, and a `Verifier` appraises it against a [`Policy`].
//!
//! The two exchange opaque messages, which the caller carries. Appraisal does no I/O and is given the time, so the
//! `Record` of one can be checked again offline.
#![cfg_attr(not(test), forbid(unsafe_code))]
#![cfg_attr(not(all(feature = "service", feature = "tpm")), allow(dead_code, unused_imports))]

mod bytes;
mod collect;
mod error;
mod evidence;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod pcr;
mod policy;
#[cfg(feature = "service")]
mod service;
mod session;
#[cfg(feature = "synthetic")]
#[doc(hidden)]
pub mod synthetic;
#[cfg(all(test, feature = "service", feature = "tpm"))]
mod tests;
mod time;
mod verify;
mod x509;

pub use collect::attester::{Attester, check_host_data};
pub use collect::hafnium::{HafniumAttester, HafniumBoot};
pub use error::{Check, Error, Refusal, Result};
pub use evidence::{MAX_MESSAGE, Request, Response};
pub use pcr::pcrs_of_every_image;
pub use policy::bulletins::Floor;
pub use policy::draft::Draft;
pub use policy::image::{Covers, GUEST_FIRMWARE, Image, TdxImage};
pub use policy::product::{Product, Tcb};
pub use policy::rules::Policy;
#[cfg(feature = "service")]
pub use service::{
    admission::Step,
    audit::{AuditSummary, check_audit_log},
    bundle::Bundle,
    capture::Capture,
    fetch::fetch_report,
    mandate::Mandate,
    saved::{Finding, Saved, inspection::Inspection, quote::SavedQuote},
    server::{Service, ServiceFiles},
    survey::Survey,
    verifier::Verifier,
};
pub use session::{Session, Start, owners_digest};
pub use time::Time;
#[cfg(feature = "service")]
pub use verify::record::Record;
pub use x509::read_as_pem;
