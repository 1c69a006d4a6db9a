//! The image as the owner has it: what the hosts get of it, and the policy that admits its guests.

use std::ffi::OsString;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, ensure};
use secmpi_qemu::Spec;
use secmpi_wire::PublicKey;

use super::options::Options;
use crate::{console, external};

const OVMF: &str = "/usr/share/ovmf/OVMF.fd";

pub(super) struct Image {
    path: PathBuf,
    /// UEFI firmware that boots the disk, in place of the image's own.
    other_firmware: Option<PathBuf>,
    has_firmware: bool,
    pub(super) owners: Vec<PublicKey>,
}

/// What `secmpi image measure --json` says.
#[derive(serde::Deserialize)]
struct Measured {
    owners: Vec<PublicKey>,
    firmware: Option<String>,
}

impl Image {
    pub(super) fn open(options: &Options) -> Result<Self> {
        let path = options.image.clone().context("give --image the directory that `secmpi image build` wrote")?;
        let Measured { owners, firmware } = serde_json::from_str(&external::measure_image(&path, &["--json".into()])?)?;
        ensure!(owners.is_empty() || options.owner.is_none(), "the image has its owners built in: leave out --owner");
        let owners = match options.owner {
            Some(owner) => vec![owner],
            None if owners.is_empty() => vec![secmpi_config::owner_key()?.public()],
            None => owners,
        };
        Ok(Self { path, other_firmware: options.firmware.clone(), has_firmware: firmware.is_some(), owners })
    }

    /// Whether, without SEV-SNP, other firmware boots its disk.
    pub(super) fn boots_from_disk(&self) -> bool {
        self.other_firmware.is_some() || !self.has_firmware
    }

    /// The paths of the boot files of `spec`.
    pub(super) fn boot_files(&self, spec: &Spec) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::from_iter(spec.boot_files().iter().map(|name| self.path.join(name)));
        if spec.from_disk {
            let firmware = self.other_firmware.as_deref().unwrap_or_else(|| {
                console::note("this image has no firmware of its own, so OVMF boots it: build it again");
                Path::new(OVMF)
            });
            ensure!(firmware.is_file(), "{} is missing; Debian's package ovmf has {OVMF}", firmware.display());
            paths[0] = firmware.into();
        }
        Ok(paths)
    }

    pub(super) fn snp_policy(&self, specs: &[Spec]) -> Result<String> {
        let mut options = Vec::from_iter(specs.iter().map(|spec| format!("--vcpus={}", spec.vcpus).into()));
        options.extend(self.other_firmware.iter().flat_map(|path| ["--snp-firmware".into(), path.into()]));
        external::measure_image(&self.path, &options)
    }

    /// The values are predicted from the image, and never read from the guests.
    pub(super) fn tpm_policy(&self, authorities: &[PathBuf]) -> Result<String> {
        let mut options: Vec<OsString> = Vec::from_iter(self.boots_from_disk().then(|| "--disk".into()));
        for path in authorities {
            options.extend(["--simulated-root".into(), absolute(path)?.into()]);
        }
        external::measure_image(&self.path, &options)
    }
}
