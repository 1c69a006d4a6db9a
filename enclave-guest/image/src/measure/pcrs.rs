//! Predicts the SHA-256 PCRs after a boot.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::pe::Pe;
use crate::{manifest, sha256};

/// After the image's own firmware, whose `tpm.c` measures itself and what it starts.
pub(super) fn direct(image: &Path) -> Result<BTreeMap<u8, [u8; 32]>> {
    let hash = |name| fs::read(image.join(name)).map(|file| sha256(&file));
    let cmdline = [fs::read(image.join(manifest::CMDLINE))?, vec![0]].concat();
    Ok(BTreeMap::from([
        (0, replay(&[hash(manifest::FIRMWARE)?])),
        (4, replay(&[hash(manifest::KERNEL)?])),
        (9, replay(&[sha256(&cmdline), hash(manifest::INITRD)?])),
    ]))
}

/// After UEFI firmware has started the unified kernel image, with systemd-stub 252.
/// PCRs 0, 1 and 7 are left out: they vary with the firmware and the machine's size.
pub(super) fn from_disk(uki: &[u8]) -> Result<BTreeMap<u8, [u8; 32]>> {
    let uki = Pe::parse(uki)?;
    // TCG PC Client Platform Firmware Profile, 3.3.4.
    let separator = sha256(&[0; 4]);
    let boot_attempt = sha256(b"Calling EFI Application from Boot Option");
    let kernel = Pe::parse(uki.section(".linux")?)?;

    // The kernel's own stub measures its load options, which are UTF-16 with a terminator, and then the initrd.
    let options: Vec<u8> = uki.section(".cmdline")?.iter().chain(&[0]).flat_map(|&byte| [byte, 0]).collect();

    let mut sections = Vec::new();
    for name in [".linux", ".osrel", ".cmdline", ".initrd"] {
        sections.extend([sha256(format!("{name}\0").as_bytes()), sha256(uki.section(name)?)]);
    }
    Ok(BTreeMap::from([
        // No option ROM or added UEFI driver ran.
        (2, replay(&[separator])),
        (4, replay(&[boot_attempt, separator, uki.authenticode()?, kernel.authenticode()?])),
        (9, replay(&[sha256(&options), sha256(uki.section(".initrd")?)])),
        (11, replay(&sections)),
        // The stub was given no other command line, credential or system extension.
        (12, replay(&[])),
        (13, replay(&[])),
    ]))
}

fn replay(events: &[[u8; 32]]) -> [u8; 32] {
    events.iter().fold([0; 32], |pcr, event| sha256(&[pcr, *event].concat()))
}
