//! `secmpi image measure`: what evidence from this image will say, as a policy.

mod pcrs;
mod snp;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use secmpi_attest::{Covers, Draft, Image, Policy};
use secmpi_wire::Assurance;
use serde_json::json;

use crate::manifest::{self, Manifest};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The directory that `secmpi image build` wrote
    #[arg(long, value_name = "DIR")]
    image: PathBuf,
    /// Refuse unless this is the image's own firmware, as an SEV-SNP launch needs
    #[arg(long, value_name = "FILE", requires = "vcpus")]
    snp_firmware: Option<PathBuf>,
    /// Predict SEV-SNP launches with these numbers of vCPUs, instead of a boot with a TPM
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=255))]
    vcpus: Vec<u32>,
    /// Admit the image behind Azure's paravisor, which has this SEV-SNP measurement
    #[arg(long, value_name = "HEX", value_parser = measurement, conflicts_with = "vcpus")]
    paravisor: Vec<[u8; 48]>,
    /// Trust the TPMs whose endorsement keys this authority certifies
    #[arg(long, value_name = "FILE")]
    root: Vec<PathBuf>,
    /// Trust the attestation keys that this cloud's authority certifies
    #[arg(long, value_name = "FILE")]
    provider_root: Vec<PathBuf>,
    /// Trust this authority's software TPMs, and accept the level `simulated`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["vcpus", "paravisor"])]
    simulated_root: Vec<PathBuf>,
    /// With --simulated-root: other firmware boots the disk, as on a cloud
    #[arg(long, requires = "simulated_root")]
    disk: bool,
    /// Give the bare values as JSON, instead of a policy
    #[arg(long)]
    json: bool,
    /// Write to this file, instead of standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let manifest = Manifest::load(&args.image)?;
    let direct = manifest.firmware.is_some() && !args.simulated_root.is_empty() && !args.disk;
    let pcrs =
        if direct { pcrs::direct(&args.image)? } else { pcrs::from_disk(&fs::read(args.image.join(manifest::UKI))?)? };
    if !args.vcpus.is_empty() {
        snp::check_firmware(&manifest, args.snp_firmware.as_deref())?;
    }
    let digests = args.vcpus.iter().map(|&vcpus| Ok((vcpus, snp::launch_digest(&args.image, vcpus)?)));
    let digests: BTreeMap<_, _> = digests.collect::<Result<_>>()?;
    let text = if args.json {
        let Manifest { root_jobs, owners, firmware, .. } = manifest;
        let values = json!({
            "pcrs": in_hex(&pcrs),
            "snp_measurements": in_hex(&digests),
            "firmware": firmware,
            "root_jobs": root_jobs,
            "owners": owners,
        });
        format!("{values:#}\n")
    } else {
        policy(args, &manifest, pcrs, digests.into_values().collect())?
    };
    match &args.out {
        Some(path) => fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?,
        None => print!("{text}"),
    }
    Ok(())
}

fn policy(args: &Args, manifest: &Manifest, pcrs: BTreeMap<u8, [u8; 32]>, digests: Vec<[u8; 48]>) -> Result<String> {
    let kind = if manifest.root_jobs { "guest with root jobs" } else { "guest" };
    let name = format!("{kind} {}", &manifest.files[manifest::UKI][..12]);
    let (minimum, image) = if !digests.is_empty() {
        let (snp_covers, snp_firmware) = (Some(Covers::Kernel), manifest.firmware.clone());
        (
            Assurance::Confidential,
            Image { name, snp_measurements: digests, snp_covers, snp_firmware, ..Image::default() },
        )
    } else if !args.paravisor.is_empty() {
        let (snp_measurements, snp_covers) = (args.paravisor.clone(), Some(Covers::Paravisor));
        (Assurance::Confidential, Image { name, pcrs, snp_measurements, snp_covers, ..Image::default() })
    } else {
        let level = if args.simulated_root.is_empty() { Assurance::Measured } else { Assurance::Simulated };
        (level, Image { name, pcrs, ..Image::default() })
    };
    let certificates = |paths: &[PathBuf]| paths.iter().map(|path| pem(path)).collect::<Result<Vec<_>>>();
    let draft = Draft {
        minimum,
        images: vec![image],
        co_owners: if manifest.owners.len() > 1 { manifest.owners.clone() } else { Vec::new() },
        roots: certificates(&args.root)?,
        provider_roots: certificates(&args.provider_root)?,
        simulated_roots: certificates(&args.simulated_root)?,
        ..Draft::default()
    };
    let text = draft.to_toml();
    Policy::parse(&text)?;
    let trusts_no_tpm = [&args.root, &args.provider_root, &args.simulated_root].iter().all(|roots| roots.is_empty());
    if minimum != Assurance::Confidential && trusts_no_tpm {
        eprintln!("secmpi: the policy admits no node until it trusts a TPM: give --root or --provider-root");
    }
    Ok(text)
}

/// Reads PEM or DER.
fn pem(path: &Path) -> Result<String> {
    let file = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(match str::from_utf8(&file) {
        Ok(text) if text.contains("-----BEGIN ") => text.to_owned(),
        _ => {
            let lines: String = file.chunks(48).map(|line| STANDARD.encode(line) + "\n").collect();
            format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
        }
    })
}

fn measurement(text: &str) -> Result<[u8; 48], &'static str> {
    hex::FromHex::from_hex(text).map_err(|_| "an SEV-SNP measurement has 96 hex digits")
}

fn in_hex<K: Copy + Ord, V: AsRef<[u8]>>(values: &BTreeMap<K, V>) -> BTreeMap<K, String> {
    values.iter().map(|(&key, value)| (key, hex::encode(value))).collect()
}
