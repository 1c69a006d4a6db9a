//! What to start on one host.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::files;

/// The guests' link is one /24.
pub const MAX_NODES: u8 = 254;
/// Why a guest has stopped whose agent has exited. For the guest of [`OneJob`], that is the usual end.
pub(crate) const AGENT_ENDED: &str = "its agent ended";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    /// This host's share of the cluster's nodes.
    pub nodes: Range<u8>,
    pub vcpus: u8,
    pub memory_mib: u32,
    /// Other UEFI firmware boots the image's disk, as on a cloud. Otherwise the image's own starts the kernel.
    pub from_disk: bool,
    /// An absolute path, or a name to look up in `PATH`.
    pub qemu: PathBuf,
    pub accelerator: Accelerator,
    pub security: Security,
    /// Public keys in hex.
    pub owners: Vec<String>,
    /// The host's address on which the guests' ports are forwarded.
    pub listen: Ipv4Addr,
    pub network: Network,
    pub boot_timeout: Duration,
    /// How long a guest may use the processor without a heartbeat.
    pub watchdog: Duration,
    /// Set if the host has one guest, which runs one submitted job and is never reset.
    #[serde(default)]
    pub one_job: Option<OneJob>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OneJob {
    /// The guest's name. It begins with a letter, and holds only letters, digits and hyphens.
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Accelerator {
    Kvm,
    /// Software emulation.
    Tcg,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Security {
    /// Measured boot into a software TPM.
    Tpm,
    Snp {
        host_data: [u8; 32],
        processor: Generation,
    },
}

/// The processors that have SEV-SNP, oldest first.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Generation {
    Milan,
    Genoa,
    Turin,
}

impl Generation {
    /// QEMU's name for it. The launch digest depends on the model, and `secmpi image measure` predicts these three.
    pub(crate) fn model(self) -> &'static str {
        match self {
            Self::Milan => "EPYC-Milan-v2",
            Self::Genoa => "EPYC-Genoa-v1",
            Self::Turin => "EPYC-Turin-v1",
        }
    }
}

/// What joins the guests.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Network {
    /// The supervisor itself, which can write every frame to a pcap file at this absolute path.
    Switch { capture: Option<PathBuf> },
    /// Each guest has a block of the host's TCP ports.
    Passt,
    /// Each guest has a port of the host's bridge, and an address in this /24.
    Tap { bridge: String, subnet: [u8; 3] },
}

impl Spec {
    /// What the host needs of the image, by the names that they have there. The firmware comes first.
    pub fn boot_files(&self) -> &'static [&'static str] {
        match self.from_disk {
            true => &[files::FIRMWARE, files::DISK],
            false => &[files::FIRMWARE, files::HASHES, files::KERNEL, files::INITRD, files::CMDLINE],
        }
    }

    /// The guest's host name, which is also that of its directory.
    pub fn name(&self, index: u8) -> String {
        self.one_job.as_ref().map_or_else(|| node_name(index), |one_job| one_job.name.clone())
    }

    /// Where the other guests reach this one.
    pub(crate) fn address(&self, index: u8) -> Ipv4Addr {
        match self.network {
            Network::Switch { .. } => Ipv4Addr::new(10, 77, 0, index + 1),
            Network::Passt => self.listen,
            Network::Tap { subnet: [a, b, c], .. } => Ipv4Addr::new(a, b, c, index + 1),
        }
    }

    pub(crate) fn mac(&self, index: u8) -> [u8; 6] {
        let [a, b, c, d] = self.address(index).octets();
        [0x52, 0x54, a, b, c, d]
    }
}

pub fn node_name(index: u8) -> String {
    format!("node{index}")
}
