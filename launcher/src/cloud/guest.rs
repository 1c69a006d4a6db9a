//! The image that a cloud boots, and the policy that admits it there.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hex::FromHex;
use secmpi_attest::Draft;
use secmpi_config::owner_key;
use secmpi_wire::PublicKey;
use serde::Deserialize;

use super::provider::{CloudVendor, Site};
use crate::external;

/// What `secmpi image measure --json` says.
#[derive(Deserialize)]
pub(super) struct Guest {
    pcrs: BTreeMap<u8, String>,
    nitro_pcrs: BTreeMap<u8, String>,
    owners: Vec<PublicKey>,
}

impl Guest {
    pub fn measure(image: &Path) -> Result<Self> {
        let guest: Self = serde_json::from_str(&external::measure_image(image, &["--json".into()])?)?;
        ensure!(
            guest.owners.contains(&owner_key()?.public()),
            "a guest on a cloud obeys only the keys in its image: build it with --owner \"$(secmpi attest key)\""
        );
        Ok(guest)
    }

    /// The policy that admits it at `site`. Only AWS's names the `instances`.
    pub fn policy(&self, site: &Site, instances: Vec<String>) -> Result<Draft> {
        let mut draft = match site.provider {
            CloudVendor::Gcp => Draft::for_google(from_hex(&self.pcrs)?, &site.account),
            CloudVendor::Azure => Draft::for_azure(from_hex(&self.pcrs)?),
            CloudVendor::Aws => Draft::for_aws(from_hex(&self.nitro_pcrs)?, instances),
        };
        if self.owners.len() > 1 {
            draft.co_owners = self.owners.clone();
        }
        Ok(draft)
    }
}

fn from_hex<T: FromHex<Error = hex::FromHexError>>(values: &BTreeMap<u8, String>) -> Result<BTreeMap<u8, T>> {
    values.iter().map(|(&index, digits)| Ok((index, T::from_hex(digits)?))).collect()
}

/// Copies the disk, filled up to a multiple of `unit` bytes.
pub(super) fn padded(disk: &Path, copy: &Path, unit: u64) -> Result<()> {
    let written = fs::copy(disk, copy).and_then(|size| {
        fs::set_permissions(copy, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        File::options().write(true).open(copy)?.set_len(size.next_multiple_of(unit))
    });
    written.with_context(|| format!("cannot copy {}", disk.display()))
}
