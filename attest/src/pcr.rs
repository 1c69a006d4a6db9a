//! The platform configuration registers of a TPM.

use crate::session::{sha256, sha384};
use std::collections::BTreeMap;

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

/// The PCRs that are the same whichever image a cloud's firmware boots. `N` is 32 for the SHA-256 bank, and 48 for the
/// SHA-384 bank.
pub fn pcrs_of_every_image<const N: usize>() -> BTreeMap<u8, [u8; N]> {
    // Firmware ends its measurements in each PCR with this event.
    let separator = [0; 4];
    let separator_alone = match N {
        32 => extend(&[0; 32], &sha256(&separator)).to_vec(),
        _ => extend_384(&[0; 48], &sha384(&separator)).to_vec(),
    };
    BTreeMap::from([
        // No option ROM or added UEFI driver ran.
        (2, separator_alone.try_into().expect("a bank's digests have 32 or 48 bytes")),
        // The stub was given no other command line, credential or system extension.
        (12, [0; N]),
        (13, [0; N]),
    ])
}
