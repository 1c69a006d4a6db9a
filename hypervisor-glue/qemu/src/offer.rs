//! What a host can do for guests. It only says so: the owner decides, and evidence shows what came of it.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, TcpListener, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::{Deserialize, Serialize};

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
    /// The best model of processor for an SEV-SNP guest, if KVM can run one.
    pub snp: Option<Generation>,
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
        let has_snp = fs::read_to_string("/sys/module/kvm_amd/parameters/sev_snp").is_ok_and(|on| on.trim() == "Y");
        let cpuinfo = || fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        Offer {
            kvm: cfg!(target_arch = "x86_64") && may_use("/dev/kvm"),
            snp: has_snp.then(|| best_model(&cpuinfo(), &models(&self.qemu))),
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

fn models(qemu: &Path) -> String {
    let listing = Command::new(qemu).args(["-cpu", "help"]).output();
    listing.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
}

/// The host's own generation, or the latest before it that its QEMU knows.
fn best_model(cpuinfo: &str, models: &str) -> Generation {
    let field = |name| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).and_then(|(_, value)| value.trim().parse::<u32>().ok())
    };
    let own = match (field("cpu family"), field("model")) {
        (Some(0x1a..), _) => Generation::Turin,
        (Some(0x19), Some(0x10..=0x1f | 0xa0..=0xaf)) => Generation::Genoa,
        _ => Generation::Milan,
    };
    let is_usable = |model: &Generation| *model <= own && models.split_whitespace().any(|word| word == model.model());
    [Generation::Turin, Generation::Genoa].into_iter().find(is_usable).unwrap_or(Generation::Milan)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_gets_its_hosts_generation_as_far_as_qemu_knows_it() {
        let older = "x86 EPYC-Genoa-v1  AMD EPYC-Genoa Processor\nx86 EPYC-Milan-v2  AMD EPYC-Milan-v2 Processor\n";
        let newer = &format!("{older}  EPYC-Turin-v1  AMD EPYC-Turin Processor\n");
        for (family, model, models, expected) in [
            (25, 1, &**newer, Generation::Milan),
            (25, 17, newer, Generation::Genoa),
            (25, 160, newer, Generation::Genoa),
            (26, 2, newer, Generation::Turin),
            (26, 2, older, Generation::Genoa),
        ] {
            let cpuinfo = format!("cpu family\t: {family}\nmodel name\t: AMD EPYC\nmodel\t\t: {model}\n");
            assert_eq!(best_model(&cpuinfo, models), expected);
        }
    }
}
