//! `secmpi image measure`: what evidence from this image will say, as a policy.

mod pcrs;
mod rtmrs;
mod snp;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use secmpi_attest::{Covers, Draft, Image, Policy, TdxImage, read_as_pem};
use secmpi_wire::Assurance;
use serde_json::json;

use crate::manifest::{self, Manifest};
use pcrs::Boot;

/// The options for SEV-SNP and for TPMs.
const TRUST: [&str; 5] = ["vcpus", "paravisor", "root", "provider_root", "simulated_root"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Measure the image in this directory, which `secmpi image build` wrote
    #[arg(long, value_name = "DIR")]
    image: PathBuf,
    /// Check that this file is the image's own firmware, which an SEV-SNP launch needs, and fail if it is not
    #[arg(long, value_name = "FILE", requires = "vcpus")]
    snp_firmware: Option<PathBuf>,
    /// Admit the image under SEV-SNP with these numbers of vCPUs, on Milan, Genoa and Turin [default: admit it when it
    /// boots with a TPM]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=255))]
    vcpus: Vec<u32>,
    /// Admit the image on Azure, whose firmware inside the VM (the paravisor) has this SEV-SNP measurement
    #[arg(long, value_name = "HEX", value_parser = measurement, conflicts_with = "vcpus")]
    paravisor: Vec<[u8; 48]>,
    /// Admit the image on these AWS instances, which prove what they booted with their NitroTPM
    #[arg(long, value_name = "ID,...", value_delimiter = ',', conflicts_with_all = TRUST)]
    aws_instance: Vec<String>,
    /// Admit the image under Intel TDX, on firmware that has this measurement (MRTD)
    #[arg(long, value_name = "HEX", value_parser = measurement, requires_all = ["tdx_rtmr0", "tdx_chip"])]
    #[arg(conflicts_with_all = TRUST, conflicts_with = "aws_instance")]
    tdx_mrtd: Option<[u8; 48]>,
    /// With --tdx-mrtd, expect this value in the register RTMR 0. It depends on the firmware and on the size of the VM
    #[arg(long, value_name = "HEX", value_parser = measurement, requires = "tdx_mrtd")]
    tdx_rtmr0: Option<[u8; 48]>,
    /// With --tdx-mrtd, admit only these platforms, whose hosts you trust
    #[arg(long, value_name = "PPID,...", value_delimiter = ',', requires = "tdx_mrtd")]
    tdx_chip: Vec<String>,
    /// Trust the hardware TPMs whose endorsement keys the authority in this certificate file certifies
    #[arg(long, value_name = "FILE")]
    root: Vec<PathBuf>,
    /// Trust the virtual TPMs whose attestation keys the cloud's authority in this certificate file certifies
    #[arg(long, value_name = "FILE")]
    provider_root: Vec<PathBuf>,
    /// Trust the software TPMs of the authority in this certificate file, and accept the level `simulated`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["vcpus", "paravisor"])]
    simulated_root: Vec<PathBuf>,
    /// With --simulated-root, expect that other firmware boots the image's disk, as on a cloud
    #[arg(long, requires = "simulated_root")]
    disk: bool,
    /// Print the measurements as JSON, instead of a policy
    #[arg(long)]
    json: bool,
    /// Write the result to this file [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

/// What evidence will say.
struct Prediction {
    pcrs: BTreeMap<u8, [u8; 32]>,
    nitro_pcrs: BTreeMap<u8, [u8; 48]>,
    rtmrs: BTreeMap<u8, [u8; 48]>,
    /// By processor, and then by the number of vCPUs.
    digests: BTreeMap<&'static str, BTreeMap<u32, [u8; 48]>>,
}

fn predict(args: &Args, manifest: &Manifest) -> Result<Prediction> {
    let direct = manifest.firmware.is_some() && !args.simulated_root.is_empty() && !args.disk;
    let uki = fs::read(args.image.join(manifest::UKI))?;
    let pcrs = if direct { pcrs::direct(&args.image)? } else { Boot::of(&uki)?.pcrs() };
    let boot = Boot::of(&uki)?;
    let rtmrs = rtmrs::from_disk(&fs::read(args.image.join(manifest::DISK))?, &boot)?;
    if !args.vcpus.is_empty() {
        snp::check_firmware(manifest, args.snp_firmware.as_deref())?;
        snp::check_size(&args.image)?;
    }
    let mut digests = BTreeMap::new();
    for (name, processor) in snp::PROCESSORS {
        let each = args.vcpus.iter().map(|&vcpus| Ok((vcpus, snp::launch_digest(&args.image, vcpus, processor)?)));
        digests.insert(name, each.collect::<Result<BTreeMap<_, _>>>()?);
    }
    Ok(Prediction { pcrs, nitro_pcrs: boot.pcrs(), rtmrs, digests })
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let manifest = Manifest::load(&args.image)?;
    let prediction = predict(args, &manifest)?;
    let text = if args.json {
        let Prediction { pcrs, nitro_pcrs, rtmrs, digests } = prediction;
        let Manifest { root_jobs, owners, firmware, .. } = manifest;
        let values = json!({
            "pcrs": in_hex(&pcrs),
            "nitro_pcrs": in_hex(&nitro_pcrs),
            "rtmrs": in_hex(&rtmrs),
            "snp_measurements": in_hex(&digests["milan"]),
            "snp_measurements_by_processor": BTreeMap::from_iter(digests.iter().map(|(name, each)| (name, in_hex(each)))),
            "firmware": firmware,
            "root_jobs": root_jobs,
            "owners": owners,
        });
        format!("{values:#}\n")
    } else {
        policy(args, &manifest, prediction)?
    };
    match &args.out {
        Some(path) => fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?,
        None => print!("{text}"),
    }
    Ok(())
}

fn policy(args: &Args, manifest: &Manifest, prediction: Prediction) -> Result<String> {
    let Prediction { pcrs, nitro_pcrs, mut rtmrs, digests } = prediction;
    let digests: Vec<_> = digests.into_values().flat_map(BTreeMap::into_values).collect();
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
    } else if let (Some(mrtd), Some(first)) = (args.tdx_mrtd, args.tdx_rtmr0) {
        rtmrs.insert(0, first);
        let tdx = Some(TdxImage { covers: Covers::Kernel, measurements: vec![mrtd], rtmrs });
        (Assurance::Measured, Image { name, tdx, ..Image::default() })
    } else if !args.aws_instance.is_empty() {
        (Assurance::Measured, Image { name, nitro_pcrs, ..Image::default() })
    } else {
        let level = if args.simulated_root.is_empty() { Assurance::Measured } else { Assurance::Simulated };
        (level, Image { name, pcrs, ..Image::default() })
    };
    let certificates = |paths: &[PathBuf]| paths.iter().map(|path| read_as_pem(path)).collect::<Result<Vec<_>, _>>();
    let needs_a_tpm = minimum != Assurance::Confidential && !image.pcrs.is_empty();
    let images = if args.paravisor.is_empty() { vec![image] } else { image.on_each_azure_firmware() };
    let draft = Draft {
        minimum,
        images,
        co_owners: if manifest.owners.len() > 1 { manifest.owners.clone() } else { Vec::new() },
        roots: certificates(&args.root)?,
        provider_roots: certificates(&args.provider_root)?,
        simulated_roots: certificates(&args.simulated_root)?,
        aws_instances: args.aws_instance.clone(),
        tdx_chips: args.tdx_chip.clone(),
        ..Draft::default()
    };
    let text = draft.to_toml();
    Policy::parse(&text)?;
    if needs_a_tpm && [&args.root, &args.provider_root, &args.simulated_root].iter().all(|roots| roots.is_empty()) {
        eprintln!("secmpi: the policy admits no node until it trusts a TPM: give --root or --provider-root");
    }
    Ok(text)
}

fn measurement(text: &str) -> Result<[u8; 48], &'static str> {
    hex::FromHex::from_hex(text).map_err(|_| "a measurement has 96 hex digits")
}

fn in_hex<K: Copy + Ord, V: AsRef<[u8]>>(values: &BTreeMap<K, V>) -> BTreeMap<K, String> {
    values.iter().map(|(&key, value)| (key, hex::encode(value))).collect()
}
