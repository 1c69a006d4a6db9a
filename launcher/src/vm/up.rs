//! `secmpi vm up`: chooses how to launch, boots the guests, and writes the policy that admits them.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf, absolute};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};
use secmpi_qemu::{Accelerator, MAX_NODES, Security, Spec, host_has_snp};
use secmpi_wire::PublicKey;

use super::directory::Directory;
use crate::{console, external, install};

const OVMF: &str = "/usr/share/ovmf/OVMF.fd";

#[derive(clap::Args)]
pub(super) struct Options {
    /// How many guests
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=i64::from(MAX_NODES)))]
    nodes: u8,
    /// The directory that `secmpi image build` wrote
    #[arg(long, value_name = "DIR")]
    image: Option<PathBuf>,
    /// vCPUs, and so slots, of each guest
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    vcpus: u8,
    /// Memory of each guest: MiB, or with the suffix M or G
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = mebibytes)]
    memory: u32,
    /// What protects and measures the guests
    #[arg(long, value_enum, default_value_t = Platform::Auto)]
    platform: Platform,
    /// What runs them
    #[arg(long, value_enum, default_value_t = Accel::Auto, env = "SECMPI_VM_ACCEL")]
    accel: Accel,
    /// The public key that the guests obey [default: the image's, or else yours]
    #[arg(long, value_name = "HEX")]
    owner: Option<PublicKey>,
    /// The address of this host at which the owner reaches the agents
    #[arg(long, value_name = "ADDRESS", default_value_t = Ipv4Addr::LOCALHOST)]
    listen: Ipv4Addr,
    /// Save the packets between the guests, as pcap
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// The QEMU to run
    #[arg(long, value_name = "PROGRAM", default_value = "qemu-system-x86_64")]
    qemu: PathBuf,
    /// Boot the image's disk with this UEFI firmware, as a cloud would; not under SEV-SNP [default: the image's own]
    #[arg(long, value_name = "FILE")]
    firmware: Option<PathBuf>,
    /// Give up on a guest that is not ready after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = value_parser!(u32).range(1..))]
    boot_timeout: u32,
    /// Stop a guest that runs this long without a heartbeat
    #[arg(long, value_name = "SECONDS", default_value_t = 15, value_parser = value_parser!(u32).range(3..))]
    watchdog: u32,
    #[command(flatten)]
    arm: crate::arm::UpOptions,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Platform {
    /// SEV-SNP where the host has it, and otherwise a software TPM
    Auto,
    /// AMD SEV-SNP: confidential
    Snp,
    /// Measured boot with a software TPM: simulated
    Tpm,
    /// Emulated Arm nodes, with Kitten VMs under Hafnium: simulated
    Hafnium,
}

#[derive(Clone, Copy, ValueEnum)]
enum Accel {
    /// KVM if you may use it
    Auto,
    Kvm,
    /// Software emulation
    Tcg,
}

/// What `secmpi image measure --json` says.
#[derive(serde::Deserialize)]
struct Image {
    owners: Vec<PublicKey>,
    firmware: Option<String>,
}

fn mebibytes(text: &str) -> Result<u32, &'static str> {
    let text = text.to_ascii_uppercase();
    let (number, unit) = text.strip_suffix('G').map_or((text.trim_end_matches('M'), 1), |number| (number, 1024));
    let size = number.parse::<u32>().ok().and_then(|number| number.checked_mul(unit));
    size.filter(|&size| size >= 256).ok_or("give at least 256M, as in 512M or 4G")
}

pub(super) fn run(directory: &Directory, options: &Options) -> Result<()> {
    if options.platform == Platform::Hafnium {
        let Options { image: None, owner: None, capture: None, firmware: None, nodes, vcpus, memory, arm, .. } =
            options
        else {
            anyhow::bail!("--platform hafnium takes no --image, --owner, --capture or --firmware");
        };
        return crate::arm::up(&directory.path, arm, *nodes, *vcpus, *memory);
    }
    ensure!(options.arm.description.is_none(), "--description needs --platform hafnium");
    let spec = options.spec()?;
    // Before the boot, so that unsuitable firmware is refused at once.
    let snp_policy =
        (spec.security != Security::Tpm).then(|| snp_policy(&spec, options.firmware.as_deref())).transpose()?;
    let _claim = directory.claim()?;
    let speed = if spec.accelerator == Accelerator::Tcg { "software emulation, which is slow" } else { "KVM" };
    console::note(format_args!(
        "starting {} x {} vCPU, {} MiB, under {speed}",
        spec.nodes, spec.vcpus, spec.memory_mib
    ));

    let guests = &directory.guests;
    let starting = guests.start(&install::find("libexec/secmpi/secmpi-qemu")?, &spec)?;
    let nodes = guests.nodes()?;
    let policy = snp_policy.map_or_else(|| tpm_policy(&spec, directory), Ok)?;
    guests.wait(&Vec::from_iter(nodes.iter().map(|node| node.name.clone())), super::show_progress)?;
    directory.write(&nodes, spec.vcpus, policy.as_bytes())?;
    starting.keep()?;

    match spec.security {
        Security::Tpm => {
            console::note("the guests are simulated: they are not confidential, as this host can read them")
        }
        Security::Snp { .. } => console::note("the guests run under SEV-SNP, so a reset boots them anew"),
    }
    console::note(format_args!(
        "use them with `secmpi run --cluster {0}`; end them with `secmpi vm down --cluster {0}`",
        directory.path.display()
    ));
    Ok(())
}

impl Options {
    fn image(&self) -> Result<&Path> {
        self.image.as_deref().context("give --image the directory that `secmpi image build` wrote")
    }

    fn spec(&self) -> Result<Spec> {
        ensure!(!self.listen.is_unspecified(), "--listen takes the one address at which the owner reaches this host");
        let accelerator = match self.accel {
            Accel::Auto => Accelerator::best(),
            Accel::Kvm => Accelerator::Kvm,
            Accel::Tcg => Accelerator::Tcg,
        };
        let snp = match self.platform {
            Platform::Auto => host_has_snp() && accelerator == Accelerator::Kvm,
            Platform::Snp => true,
            Platform::Tpm | Platform::Hafnium => false,
        };
        ensure!(!snp || host_has_snp(), "this host's KVM does not offer SEV-SNP; --platform tpm simulates an enclave");
        ensure!(
            !snp || accelerator == Accelerator::Kvm,
            "SEV-SNP needs KVM, and the right to open /dev/kvm and /dev/sev"
        );

        let image: Image = serde_json::from_str(&external::measure_image(self.image()?, &["--json".into()])?)?;
        let disk_firmware = if snp { None } else { self.disk_firmware(&image)? };
        let owners = self.owners(image.owners)?;
        Ok(Spec {
            nodes: self.nodes,
            vcpus: self.vcpus,
            memory_mib: self.memory,
            image: absolute(self.image()?)?,
            disk_firmware,
            qemu: if self.qemu.components().count() > 1 { absolute(&self.qemu)? } else { self.qemu.clone() },
            accelerator,
            security: if snp {
                Security::Snp { host_data: secmpi_attest::owners_digest(&owners) }
            } else {
                Security::Tpm
            },
            owners: owners.iter().map(PublicKey::to_string).collect(),
            listen: self.listen,
            capture: self.capture.as_deref().map(absolute).transpose()?,
            boot_timeout: Duration::from_secs(self.boot_timeout.into()),
            watchdog: Duration::from_secs(self.watchdog.into()),
        })
    }

    fn disk_firmware(&self, image: &Image) -> Result<Option<PathBuf>> {
        let path = match &self.firmware {
            Some(path) => absolute(path)?,
            None if image.firmware.is_some() => return Ok(None),
            None => {
                console::note("this image has no firmware of its own, so OVMF boots it: build it again");
                OVMF.into()
            }
        };
        ensure!(path.is_file(), "{} is missing; Debian's package ovmf has {OVMF}", path.display());
        Ok(Some(path))
    }

    fn owners(&self, owners: Vec<PublicKey>) -> Result<Vec<PublicKey>> {
        match self.owner {
            _ if !owners.is_empty() => {
                ensure!(self.owner.is_none(), "the image has its owners built in: leave out --owner");
                Ok(owners)
            }
            Some(owner) => Ok(vec![owner]),
            None => Ok(vec![secmpi_attest::owner_key()?.public()]),
        }
    }
}

fn snp_policy(spec: &Spec, firmware: Option<&Path>) -> Result<String> {
    let mut options = vec![format!("--vcpus={}", spec.vcpus).into()];
    options.extend(firmware.into_iter().flat_map(|path| ["--snp-firmware".into(), path.into()]));
    external::measure_image(&spec.image, &options)
}

/// The values are predicted from the image, and never read from the guests.
fn tpm_policy(spec: &Spec, directory: &Directory) -> Result<String> {
    let mut options = vec!["--simulated-root".into(), absolute(directory.guests.tpm_authority())?.into()];
    options.extend(spec.disk_firmware.as_ref().map(|_| "--disk".into()));
    external::measure_image(&spec.image, &options)
}
