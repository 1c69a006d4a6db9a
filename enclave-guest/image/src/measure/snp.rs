//! Predicts the SEV-SNP launch digest of a guest that `secmpi vm up` starts.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use secmpi_proto::text;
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

/// Under SEV-SNP the firmware uses only the memory below 4 GiB, of which a large guest has 2 GiB. It holds the initrd
/// there, and the kernel's stub makes a second copy.
const MAX_INITRD: u64 = 900 << 20;

/// Refuses an image on which the firmware would halt.
pub(super) fn check_size(image: &Path) -> Result<()> {
    let size = fs::metadata(image.join(manifest::INITRD))?.len();
    ensure!(
        size <= MAX_INITRD,
        "the image's initrd has {}, and under SEV-SNP the firmware has room for {}: add less to the image, and bring \
         data in with --stage-in",
        text::size(size),
        text::size(MAX_INITRD)
    );
    Ok(())
}

/// Only the image's own firmware is known to start the hashed kernel and nothing else.
pub(super) fn check_firmware(manifest: &Manifest, named: Option<&Path>) -> Result<()> {
    ensure!(
        manifest.firmware.as_deref() == Some(secmpi_attest::GUEST_FIRMWARE),
        "this image has no firmware that is known to keep the host's code out: build it again with this secmpi"
    );
    if let Some(path) = named {
        let file = secmpi_config::files::read(path)?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_initrd_that_does_not_fit_twice_below_4_gib_is_refused() {
        let image = tempfile::tempdir().unwrap();
        let initrd = fs::File::create(image.path().join(manifest::INITRD)).unwrap();
        initrd.set_len(900 << 20).unwrap();
        check_size(image.path()).unwrap();
        initrd.set_len(1 << 30).unwrap();
        assert!(check_size(image.path()).unwrap_err().to_string().contains("has 1 GiB"));
    }
}
