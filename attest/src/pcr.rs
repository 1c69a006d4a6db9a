//! The platform configuration registers of a TPM, in the SHA-256 bank.

use crate::session::sha256;

/// The last PCR that cannot be reset. Firmware and kernel leave it alone.
pub(crate) const OWNER_PCR: u8 = 15;
pub(crate) const PCR_COUNT: usize = 24;

pub(crate) fn extend(pcr: &[u8; 32], digest: &[u8]) -> [u8; 32] {
    sha256(&[pcr, digest].concat())
}
