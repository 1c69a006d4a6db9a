//! What to start.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The guests' link is one /24.
pub const MAX_NODES: u8 = 254;

/// Paths are absolute.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub nodes: u8,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub image: PathBuf,
    /// UEFI firmware that boots the image's disk, as on a cloud. Without it the image's own starts the kernel.
    pub disk_firmware: Option<PathBuf>,
    /// A path, or a name to look up in `PATH`.
    pub qemu: PathBuf,
    pub accelerator: Accelerator,
    pub security: Security,
    /// Public keys in hex.
    pub owners: Vec<String>,
    /// The host's address on which the agents' ports are forwarded.
    pub listen: Ipv4Addr,
    /// Write every frame between the guests to this pcap file.
    pub capture: Option<PathBuf>,
    pub boot_timeout: Duration,
    /// How long a guest may use the processor without a heartbeat.
    pub watchdog: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Accelerator {
    Kvm,
    /// Software emulation.
    Tcg,
}

impl Accelerator {
    /// KVM if this user may use it.
    pub fn best() -> Self {
        let usable = cfg!(target_arch = "x86_64") && File::options().read(true).write(true).open("/dev/kvm").is_ok();
        if usable { Self::Kvm } else { Self::Tcg }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Security {
    /// Measured boot into a software TPM.
    Tpm,
    Snp {
        host_data: [u8; 32],
    },
}

pub fn host_has_snp() -> bool {
    fs::read_to_string("/sys/module/kvm_amd/parameters/sev_snp").is_ok_and(|value| value.trim() == "Y")
}

pub(crate) fn name(index: u8) -> String {
    format!("node{index}")
}

/// On the guests' own link, which the host is not on.
pub(crate) fn address(index: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 77, 0, index + 1)
}

pub(crate) fn mac(index: u8) -> [u8; 6] {
    [0x52, 0x54, 0, 0x77, 0, index]
}
