//! Predicts the SEV-SNP launch digest of a guest that `secmpi vm up` starts.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use sev::measurement::snp::{SnpMeasurementArgs, snp_calc_launch_digest};
use sev::measurement::vcpu_types::CpuType;
use sev::measurement::vmsa::{GuestFeatures, VMMType};
use sev::parser::ByteParser;

use crate::hash::sha256;
use crate::manifest::{self, Manifest};

/// SNPActive alone, which is what KVM sets for QEMU's guests.
const FEATURES: GuestFeatures = GuestFeatures(1);

/// The models that `secmpi vm up` chooses from, by its host. A model's signature is in each vCPU's measured state.
pub(super) const PROCESSORS: [(&str, CpuType); 3] =
    [("milan", CpuType::EpycMilanV2), ("genoa", CpuType::EpycGenoaV1), ("turin", CpuType::EpycTurinV1)];

/// Only the image's own firmware is known to start the hashed kernel and nothing else.
pub(super) fn check_firmware(manifest: &Manifest, named: Option<&Path>) -> Result<()> {
    ensure!(
        manifest.firmware.as_deref() == Some(secmpi_attest::GUEST_FIRMWARE),
        "this image has no firmware that is known to keep the host's code out: build it again with this secmpi"
    );
    if let Some(path) = named {
        let file = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            manifest.files[manifest::FIRMWARE] == hex::encode(sha256(&file)),
            "{} is not known to keep the host's code out, so it cannot earn `confidential`: name no firmware, and \
             the image's own is used",
            path.display()
        );
    }
    Ok(())
}

pub(super) fn launch_digest(image: &Path, vcpus: u32, vcpu_type: CpuType) -> Result<[u8; 48]> {
    let cmdline = fs::read_to_string(image.join(manifest::CMDLINE))?;
    let digest = snp_calc_launch_digest(SnpMeasurementArgs {
        vcpus,
        vcpu_type,
        ovmf_file: image.join(manifest::FIRMWARE),
        guest_features: FEATURES,
        kernel_file: Some(image.join(manifest::KERNEL)),
        initrd_file: Some(image.join(manifest::INITRD)),
        append: Some(&cmdline),
        ovmf_hash_str: None,
        vmm_type: Some(VMMType::QEMU),
    })
    .context("cannot compute the launch digest")?;
    Ok(digest.to_bytes()?)
}
