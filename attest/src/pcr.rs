//! The platform configuration registers of a TPM.

use crate::session::{sha256, sha384};

/// The last PCR that cannot be reset. Firmware and kernel leave it alone.
pub(crate) const OWNER_PCR: u8 = 15;
pub(crate) const PCR_COUNT: usize = 24;

pub(crate) fn extend(pcr: &[u8; 32], digest: &[u8]) -> [u8; 32] {
    sha256(&[pcr, digest].concat())
}

/// The same in the SHA-384 bank, and for the registers of TDX.
pub(crate) fn extend_384(pcr: &[u8; 48], digest: &[u8]) -> [u8; 48] {
    sha384(&[pcr, digest].concat())
}
