//! The image that a cloud boots, and the policy that admits it there.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hex::FromHex;
use secmpi_attest::{Covers, Draft, Image};
use secmpi_config::owner_key;
use secmpi_wire::{Assurance, PublicKey};
use serde::Deserialize;

use super::provider::{CloudVendor, Instance, Site};
use crate::external;

const NAME: &str = "guest";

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

    pub fn policy(&self, site: &Site, nodes: &[Instance]) -> Result<String> {
        let image = Image { name: NAME.into(), pcrs: from_hex(&self.pcrs)?, ..Image::default() };
        let draft = match site.provider {
            CloudVendor::Gcp => {
                let google_projects = vec![site.account.clone()];
                Draft { minimum: Assurance::Measured, images: vec![image], google_projects, ..Draft::default() }
            }
            CloudVendor::Azure => {
                let image = Image { snp_covers: Some(Covers::Paravisor), any_signed_paravisor: true, ..image };
                Draft { images: vec![image], ..Draft::default() }
            }
            CloudVendor::Aws => {
                let image = Image { pcrs: BTreeMap::new(), nitro_pcrs: from_hex(&self.nitro_pcrs)?, ..image };
                let aws_instances = nodes.iter().map(|node| node.id.clone()).collect();
                Draft { minimum: Assurance::Measured, images: vec![image], aws_instances, ..Draft::default() }
            }
        };
        Ok(Draft { co_owners: if self.owners.len() > 1 { self.owners.clone() } else { Vec::new() }, ..draft }.to_toml())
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
