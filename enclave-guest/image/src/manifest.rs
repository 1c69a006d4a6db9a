//! The files of an image directory, and `image.toml`, which describes them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use secmpi_wire::PublicKey;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::hash::sha256;

pub(crate) const VERSION: u32 = 1;

/// The disk is the largest file, and holds an initrd of up to 2 GiB.
const MAX_FILE: u64 = 3 << 30;

pub(crate) const MANIFEST: &str = "image.toml";
pub(crate) const LOCK: &str = "packages.lock";
pub(crate) const UKI: &str = "uki.efi";
pub(crate) const DISK: &str = "disk.img";
pub(crate) const KERNEL: &str = "vmlinuz";
pub(crate) const INITRD: &str = "initrd";
pub(crate) const CMDLINE: &str = "cmdline";
pub(crate) const FIRMWARE: &str = "firmware.fd";
pub(crate) const HASHES: &str = "hashes";

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) version: u32,
    pub(crate) root_jobs: bool,
    /// The keys that are built in.
    pub(crate) owners: Vec<PublicKey>,
    /// What policies call the firmware. Images of secmpi 0.1.0 have none.
    pub(crate) firmware: Option<String>,
    #[serde(default)]
    pub(crate) firmware_compilers: Vec<String>,
    /// The SHA-256 of every other file, in hex.
    pub(crate) files: BTreeMap<String, String>,
}

impl Manifest {
    /// Reads the manifest of `image`, and checks the files against it.
    pub(crate) fn load(image: &Path) -> Result<Self> {
        let manifest: Self = read_versioned(&image.join(MANIFEST))
            .with_context(|| format!("{} is not an image from `secmpi image build`", image.display()))?;
        let with_firmware = manifest.firmware.iter().flat_map(|_| [FIRMWARE, HASHES]);
        for name in [UKI, DISK, KERNEL, INITRD, CMDLINE].into_iter().chain(with_firmware) {
            let path = image.join(name);
            ensure!(
                path.is_file(),
                "cannot read {}: it is missing or not a file; build the image again",
                path.display()
            );
            let content = secmpi_config::files::read_at_most(&path, MAX_FILE)?;
            ensure!(
                manifest.files.get(name) == Some(&hex::encode(sha256(&content))),
                "{} has changed since it was built: build the image again",
                path.display()
            );
        }
        Ok(manifest)
    }
}

/// Reads a TOML file whose `version` this program knows.
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = secmpi_config::read_text(path)?;
    secmpi_config::versioned_toml(&text, VERSION).with_context(|| format!("cannot use {}", path.display()))
}
