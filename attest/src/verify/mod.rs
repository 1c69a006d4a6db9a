//! Appraisal: from evidence and a policy to an assurance level. Nothing here does I/O or reads a clock.
//!
//! Each platform has a module, which checks its signatures and gives [`claims::Claims`].

pub(crate) mod azure;
#[cfg(feature = "service")]
pub(crate) mod case;
pub(crate) mod claims;
#[cfg(feature = "service")]
pub(crate) mod facts;
pub(crate) mod hafnium;
#[cfg(feature = "service")]
mod judgement;
#[cfg(feature = "service")]
pub(crate) mod nitro;
#[cfg(feature = "service")]
pub(crate) mod record;
pub(crate) mod snp;
#[cfg(feature = "service")]
pub(crate) mod tdx;
pub(crate) mod tpm;
