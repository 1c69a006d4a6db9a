//! Predicts the PCRs after a boot. `N` is the size of a bank's digests: 32 for SHA-256, and 48 for SHA-384.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::Result;
use aws_lc_rs::digest::{Algorithm, SHA256, SHA384, digest};

use crate::hash::sha256;
use crate::manifest;
use crate::pe::Pe;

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

/// The events by which UEFI firmware starts the unified kernel image, with systemd-stub 252.
pub(super) struct Boot<const N: usize> {
    /// That image, and then its kernel.
    pub(super) programs: [[u8; N]; 2],
    /// What the kernel's own stub measures.
    pub(super) parameters: [[u8; N]; 2],
    sections: Vec<[u8; N]>,
}

impl<const N: usize> Boot<N> {
    pub(super) fn of(uki: &[u8]) -> Result<Self> {
        let uki = Pe::parse(uki)?;
        let program = |pe: &Pe| anyhow::Ok(pe.authenticode(algorithm::<N>())?.as_ref().try_into()?);
        // The load options are UTF-16 with a terminator.
        let options: Vec<u8> = uki.section(".cmdline")?.iter().chain(&[0]).flat_map(|&byte| [byte, 0]).collect();
        let mut sections = Vec::new();
        for name in [".linux", ".osrel", ".cmdline", ".initrd"] {
            sections.extend([hash(format!("{name}\0").as_bytes()), hash(uki.section(name)?)]);
        }
        Ok(Self {
            programs: [program(&uki)?, program(&Pe::parse(uki.section(".linux")?)?)?],
            parameters: [hash(&options), hash(uki.section(".initrd")?)],
            sections,
        })
    }

    /// PCRs 0, 1 and 7 are left out: they vary with the firmware and the machine's size.
    pub(super) fn pcrs(&self) -> BTreeMap<u8, [u8; N]> {
        let [attempt, separator] = boot_attempt();
        let mut pcrs = secmpi_attest::pcrs_of_every_image();
        pcrs.insert(4, replay(&[attempt, separator, self.programs[0], self.programs[1]]));
        pcrs.insert(9, replay(&self.parameters));
        pcrs.insert(11, replay(&self.sections));
        pcrs
    }
}

/// TCG PC Client Platform Firmware Profile, 3.3.4: the action, and then the separator.
pub(super) fn boot_attempt<const N: usize>() -> [[u8; N]; 2] {
    [hash(b"Calling EFI Application from Boot Option"), hash(&[0; 4])]
}

fn algorithm<const N: usize>() -> &'static Algorithm {
    if N == 32 { &SHA256 } else { &SHA384 }
}

pub(super) fn hash<const N: usize>(data: &[u8]) -> [u8; N] {
    digest(algorithm::<N>(), data).as_ref().try_into().expect("a bank's digests have 32 or 48 bytes")
}

pub(super) fn replay<const N: usize>(events: &[[u8; N]]) -> [u8; N] {
    events.iter().fold([0; N], |register, event| hash(&[register, *event].concat()))
}
