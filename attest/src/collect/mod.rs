//! The agent's side: finds the node's sources of evidence and answers the verifier.

pub(crate) mod attester;
pub(crate) mod device;
pub(crate) mod hafnium;
mod snp;
mod tdx;
#[cfg(feature = "tpm")]
pub(crate) mod tpm;
mod tsm;
