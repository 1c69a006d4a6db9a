//! Predicts the SEV-SNP launch digest of a guest that `secmpi vm up` starts.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use sev::measurement::snp::{SnpMeasurementArgs, snp_calc_launch_digest};
use sev::measurement::vcpu_types::CpuType;
use sev::measurement::vmsa::{GuestFeatures, VMMType};
use sev::parser::ByteParser;

use crate::manifest;

/// SNPActive alone, which is what KVM sets for QEMU's guests.
const FEATURES: GuestFeatures = GuestFeatures(1);

pub(super) fn launch_digest(image: &Path, firmware: &Path, vcpus: u32) -> Result<[u8; 48]> {
    let cmdline = fs::read_to_string(image.join(manifest::CMDLINE))?;
    let digest = snp_calc_launch_digest(SnpMeasurementArgs {
        vcpus,
        // The model that the launch names, on every host: its signature is in each vCPU's measured state.
        vcpu_type: CpuType::EpycMilanV2,
        ovmf_file: firmware.to_owned(),
        guest_features: FEATURES,
        kernel_file: Some(image.join(manifest::KERNEL)),
        initrd_file: Some(image.join(manifest::INITRD)),
        append: Some(&cmdline),
        ovmf_hash_str: None,
        vmm_type: Some(VMMType::QEMU),
    })
    .with_context(|| {
        format!("cannot measure {}: it must be OVMF's AmdSev build, which checks kernel hashes", firmware.display())
    })?;
    Ok(digest.to_bytes()?)
}
