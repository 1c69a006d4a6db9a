//! The options of `secmpi vm up`.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use clap::{ValueEnum, value_parser};
use secmpi_qemu::MAX_NODES;
use secmpi_wire::PublicKey;

const ELSEWHERE: &str = "Other hosts (in a Slurm allocation, its hosts by default)";

#[derive(clap::Args)]
pub(super) struct Options {
    /// How many guests in all [default: one on each host]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=i64::from(MAX_NODES)))]
    pub(super) nodes: Option<u8>,
    /// The directory that `secmpi image build` wrote
    #[arg(long, value_name = "DIR")]
    pub(super) image: Option<PathBuf>,
    /// vCPUs, and so slots, of each guest [default: its share of its host's slots, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..))]
    pub(super) vcpus: Option<u8>,
    /// Memory of each guest: MiB, or with the suffix M or G
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = mebibytes)]
    pub(super) memory: u32,
    /// What protects and measures the guests
    #[arg(long, value_enum, default_value_t = Platform::Auto)]
    pub(super) platform: Platform,
    /// What runs them
    #[arg(long, value_enum, default_value_t = Accel::Auto, env = "SECMPI_VM_ACCEL")]
    pub(super) accel: Accel,
    /// The public key that the guests obey [default: the image's, or else yours]
    #[arg(long, value_name = "HEX")]
    pub(super) owner: Option<PublicKey>,
    /// What joins the guests
    #[arg(long, value_enum, default_value_t = Fabric::Auto)]
    pub(super) network: Fabric,
    /// The hosts' bridge for --network tap [default: secmpi0]
    #[arg(long, value_name = "NAME", value_parser = device_name)]
    pub(super) bridge: Option<String>,
    /// The address of this machine at which the owner reaches the agents [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS", conflicts_with = "hosts")]
    pub(super) listen: Option<Ipv4Addr>,
    /// Save the packets between the guests, as pcap
    #[arg(long, value_name = "FILE", conflicts_with = "hosts")]
    pub(super) capture: Option<PathBuf>,
    /// The QEMU to run
    #[arg(long, value_name = "PROGRAM", default_value = "qemu-system-x86_64")]
    pub(super) qemu: PathBuf,
    /// Boot the image's disk with this UEFI firmware, as a cloud would; not under SEV-SNP [default: the image's own]
    #[arg(long, value_name = "FILE")]
    pub(super) firmware: Option<PathBuf>,
    /// Give up on a guest that is not ready after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = value_parser!(u32).range(1..))]
    pub(super) boot_timeout: u32,
    /// Stop a guest that runs this long without a heartbeat
    #[arg(long, value_name = "SECONDS", default_value_t = 15, value_parser = value_parser!(u32).range(3..))]
    pub(super) watchdog: u32,
    /// Start the guests on these hosts, each as [USER@]HOST[:SLOTS]
    #[arg(long, short = 'H', value_name = "LIST", group = "hosts", help_heading = ELSEWHERE)]
    pub(super) host: Option<String>,
    /// Start them on the hosts of this file
    #[arg(long, visible_alias = "machinefile", value_name = "FILE", group = "hosts", help_heading = ELSEWHERE)]
    pub(super) hostfile: Option<PathBuf>,
    /// Log in as `CMD HOST COMMAND` [default: ssh, or srun for a Slurm allocation's hosts]
    #[arg(long, value_name = "CMD", help_heading = ELSEWHERE)]
    pub(super) rsh: Option<String>,
    /// The path of libexec/secmpi/secmpi-qemu on the hosts [default: the one from here, which is sent where it is missing]
    #[arg(long, value_name = "PATH", help_heading = ELSEWHERE)]
    pub(super) helper: Option<String>,
    #[command(flatten)]
    pub(super) arm: crate::arm::UpOptions,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Platform {
    /// SEV-SNP; a software TPM with --accel tcg, or on this machine if it lacks SEV-SNP
    Auto,
    /// AMD SEV-SNP: confidential
    Snp,
    /// Measured boot with a software TPM: simulated
    Tpm,
    /// Emulated Arm nodes, with Kitten VMs under Hafnium: simulated
    Hafnium,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Fabric {
    /// On this machine the switch; on other hosts tap if all allow it, and otherwise passt
    Auto,
    /// A switch in user space, on one host
    Switch,
    /// The hosts' own TCP ports, through passt; it needs no privilege
    Passt,
    /// A bridge that spans the hosts, with vhost where it may be used
    Tap,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Accel {
    /// KVM if you may use it
    Auto,
    Kvm,
    /// Software emulation
    Tcg,
}

fn mebibytes(text: &str) -> Result<u32, &'static str> {
    let text = text.to_ascii_uppercase();
    let (number, unit) = text.strip_suffix('G').map_or((text.trim_end_matches('M'), 1), |number| (number, 1024));
    let size = number.parse::<u32>().ok().and_then(|number| number.checked_mul(unit));
    size.filter(|&size| size >= 256).ok_or("give at least 256M, as in 512M or 4G")
}

fn device_name(text: &str) -> Result<String, &'static str> {
    let is_plain = text.len() < 16 && text.starts_with(char::is_alphanumeric) && !text.contains(['/', ' ']);
    is_plain.then(|| text.to_owned()).ok_or("give the name of a network device")
}
