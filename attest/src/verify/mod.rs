//! Appraisal: from evidence and a policy to an assurance level. Nothing here does I/O or reads a clock.
//!
//! Each platform has a module, which checks its signatures and gives [`claims::Claims`].

pub(crate) mod azure;
pub(crate) mod case;
pub(crate) mod claims;
pub(crate) mod facts;
pub(crate) mod hafnium;
pub(crate) mod record;
pub(crate) mod snp;
pub(crate) mod tpm;
