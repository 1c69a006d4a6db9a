//! What a host can do for guests. It only says so: the owner decides, and evidence shows what came of it.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, TcpListener, ToSocketAddrs};
use std::path::PathBuf;
use std::process::Command;

use serde::{Deserialize, Serialize};

use crate::snp_host::{HostCheck, HostFirmware, SnpHost};
use crate::spec::Generation;
use crate::tap;

#[derive(Serialize, Deserialize)]
pub struct Enquiry {
    /// What the owner calls this host, unless it is the owner's own machine.
    pub name: Option<String>,
    pub qemu: PathBuf,
    pub bridge: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Offer {
    /// This user may use KVM.
    pub kvm: bool,
    /// KVM offers SEV-SNP. Only `snp_checks` show whether this user can start such a guest.
    pub snp_is_enabled: bool,
    /// The best model of processor for an SEV-SNP guest, if processor and QEMU have one.
    pub snp: Option<Generation>,
    pub snp_checks: Vec<HostCheck>,
    pub snp_firmware: Option<HostFirmware>,
    pub passt: bool,
    /// Why a guest cannot have a port of the bridge.
    pub no_tap: Option<String>,
    /// Where others reach this host.
    pub address: Option<Ipv4Addr>,
    /// A directory for the state of a cluster.
    pub scratch: PathBuf,
}

impl Enquiry {
    pub(crate) fn answer(&self) -> Offer {
        let host = SnpHost::examine(&self.qemu);
        Offer {
            kvm: cfg!(target_arch = "x86_64") && may_use("/dev/kvm"),
            snp_is_enabled: host.is_enabled_in_kvm(),
            snp: host.best_model(),
            snp_checks: host.checks(),
            snp_firmware: host.firmware(),
            passt: Command::new("passt").arg("--version").output().is_ok(),
            no_tap: self.bridge.as_ref().and_then(|bridge| Some(format!("{:#}", tap::open(bridge).err()?))),
            address: self.name.as_deref().and_then(own_address),
            scratch: std::env::var_os("TMPDIR")
                .and_then(|path| fs::canonicalize(path).ok())
                .unwrap_or("/var/tmp".into()),
        }
    }
}

pub(crate) fn may_use(device: &str) -> bool {
    File::options().read(true).write(true).open(device).is_ok()
}

/// A host often takes its own name for loopback, and does not know an alias of the owner's. Then ssh tells.
fn own_address(name: &str) -> Option<Ipv4Addr> {
    let named = (name, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip());
    let login = std::env::var("SSH_CONNECTION").ok().and_then(|ends| ends.split(' ').nth(2)?.parse().ok());
    named.chain(login).find_map(|ip: IpAddr| match ip.to_canonical() {
        IpAddr::V4(ip) if !ip.is_loopback() && TcpListener::bind((ip, 0)).is_ok() => Some(ip),
        _ => None,
    })
}
