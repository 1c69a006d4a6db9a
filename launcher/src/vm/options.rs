//! The options of `secmpi vm up`.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use clap::{ValueEnum, value_parser};
use secmpi_qemu::MAX_NODES;
use secmpi_wire::PublicKey;

const ELSEWHERE: &str = "Other hosts (in a Slurm allocation, its hosts by default)";

#[derive(clap::Args)]
pub(super) struct Options {
    /// Start this many guests in all [default: one on each host]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=i64::from(MAX_NODES)))]
    pub(super) nodes: Option<u8>,
    /// Boot the image in this directory, which `secmpi image build` wrote
    #[arg(long, value_name = "DIR")]
    pub(super) image: Option<PathBuf>,
    /// Give each guest this many vCPUs, and as many slots for ranks [default: its share of its host's slots, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..))]
    pub(super) vcpus: Option<u8>,
    /// Give each guest this much memory, such as 512M or 4G. A plain number means MiB
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = mebibytes)]
    pub(super) memory: u32,
    /// Choose what protects the guests and proves what they run
    #[arg(long, value_enum, default_value_t = Platform::Auto)]
    pub(super) platform: Platform,
    /// Choose how QEMU runs the guests
    #[arg(long, value_enum, default_value_t = Accel::Auto, env = "SECMPI_VM_ACCEL")]
    pub(super) accel: Accel,
    /// Have the guests accept jobs from the owner of this public key [default: the owners built into the image, or else
    /// you]
    #[arg(long, value_name = "HEX")]
    pub(super) owner: Option<PublicKey>,
    /// Choose the network between the guests
    #[arg(long, value_enum, default_value_t = Fabric::Auto)]
    pub(super) network: Fabric,
    /// With --network tap, attach the guests to this bridge on each host [default: secmpi0]
    #[arg(long, value_name = "NAME", value_parser = device_name)]
    pub(super) bridge: Option<String>,
    /// Make the guests' agents reachable at this address of this machine [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS", conflicts_with = "hosts")]
    pub(super) listen: Option<Ipv4Addr>,
    /// Save the packets between the guests to this file, in pcap format
    #[arg(long, value_name = "FILE", conflicts_with = "hosts")]
    pub(super) capture: Option<PathBuf>,
    /// Run this QEMU
    #[arg(long, value_name = "PROGRAM", default_value = "qemu-system-x86_64")]
    pub(super) qemu: PathBuf,
    /// Boot the image's disk with this UEFI firmware, as a cloud would. This does not work under SEV-SNP [default: the
    /// image's own firmware]
    #[arg(long, value_name = "FILE")]
    pub(super) firmware: Option<PathBuf>,
    /// Give up on a guest that is not ready after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = value_parser!(u32).range(1..))]
    pub(super) boot_timeout: u32,
    /// Stop a guest that has run this long without sending a heartbeat
    #[arg(long, value_name = "SECONDS", default_value_t = 15, value_parser = value_parser!(u32).range(3..))]
    pub(super) watchdog: u32,
    /// Start the guests on these hosts, separated by commas, each written as [USER@]HOST[:SLOTS]
    #[arg(long, short = 'H', value_name = "LIST", group = "hosts", help_heading = ELSEWHERE)]
    pub(super) host: Option<String>,
    /// Start the guests on the hosts that this hostfile lists
    #[arg(long, visible_alias = "machinefile", value_name = "FILE", group = "hosts", help_heading = ELSEWHERE)]
    pub(super) hostfile: Option<PathBuf>,
    /// Log in to each host by running `CMD HOST COMMAND` [default: ssh, or srun for the hosts of a Slurm allocation]
    #[arg(long, value_name = "CMD", help_heading = ELSEWHERE)]
    pub(super) rsh: Option<String>,
    /// Run the libexec/secmpi/secmpi-qemu that is installed at this path on the hosts [default: send this machine's to
    /// each host that lacks it]
    #[arg(long, value_name = "PATH", help_heading = ELSEWHERE)]
    pub(super) helper: Option<String>,
    #[command(flatten)]
    pub(super) arm: crate::arm::UpOptions,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Platform {
    /// Use SEV-SNP. Use a software TPM instead with --accel tcg, or if the guests run on this machine and it lacks
    /// SEV-SNP
    Auto,
    /// Use AMD SEV-SNP, which gives the level `confidential`
    Snp,
    /// Measure the boot with a software TPM, which gives the level `simulated`
    Tpm,
    /// Emulate Arm nodes with Kitten VMs under Hafnium, which gives the level `simulated`
    Hafnium,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Fabric {
    /// Use the switch on this machine. On other hosts, use tap if all of them allow it, and otherwise passt
    Auto,
    /// Use a switch in user space, which works on one host only
    Switch,
    /// Use the hosts' own TCP ports through passt, which needs no privilege
    Passt,
    /// Use tap devices on a bridge that spans the hosts, with vhost where it is allowed
    Tap,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Accel {
    /// Use KVM if you are allowed to, and otherwise software emulation
    Auto,
    /// Use KVM
    Kvm,
    /// Use software emulation, which is slow
    Tcg,
}

pub(super) fn mebibytes(text: &str) -> Result<u32, &'static str> {
    let text = text.to_ascii_uppercase();
    let (number, unit) = text.strip_suffix('G').map_or((text.trim_end_matches('M'), 1), |number| (number, 1024));
    let size = number.parse::<u32>().ok().and_then(|number| number.checked_mul(unit));
    size.filter(|&size| size >= 256).ok_or("give at least 256M, written as in 512M or 4G")
}

fn device_name(text: &str) -> Result<String, &'static str> {
    let is_plain = text.len() < 16 && text.starts_with(char::is_alphanumeric) && !text.contains(['/', ' ']);
    is_plain.then(|| text.to_owned()).ok_or("give the name of a network device")
}
