//! The firewall, then the interfaces: the first leads to the owner, and the second has the address that `secmpi vm` gave.

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::host::Host;
use crate::lease::Lease;
use crate::{layout, system};

/// What QEMU's user-mode network and passt expect. With these, a confidential guest parses no DHCP from its host.
const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const GATEWAY: &str = "10.0.2.2";

/// Returns the lease of a guest that booted from its disk.
pub(crate) fn start(host: &Host, direct: bool) -> Result<Option<Lease>> {
    let ports = format!("secmpi_ports={}-{}", host.tcp_ports.start(), host.tcp_ports.end());
    system::output(Command::new("/usr/sbin/nft").args(["-D", &ports, "-f", layout::FIREWALL]))
        .context("cannot load the firewall")?;
    system::run("ip", &["link", "set", "lo", "up"])?;
    raise_first()?;
    let lease = (!direct).then(Lease::take).transpose()?;
    let mut address = lease.as_ref().map_or_else(assume, |lease| Ok(lease.address))?;
    if let Some(given) = &host.address {
        address = given.parse().context("the host gave no valid address")?;
        system::run("ip", &["address", "add", &format!("{address}/24"), "dev", "eth1"])?;
        system::run("ip", &["link", "set", "eth1", "up"])?;
    }
    let name = host.name.clone().unwrap_or_else(|| format!("ip-{address}").replace('.', "-"));
    let plain = name.starts_with(char::is_alphabetic) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    ensure!(plain, "the host gave no valid name");
    rustix::system::sethostname(name.as_bytes())?;
    system::write("/etc/hosts", &format!("127.0.0.1 localhost\n::1 localhost\n{address} {name}\n"))?;
    Ok(lease)
}

fn raise_first() -> Result<()> {
    let appeared = (0..2400).any(|_| {
        Path::new("/sys/class/net/eth0").exists() || {
            sleep(Duration::from_millis(50));
            false
        }
    });
    ensure!(appeared, "this machine has no network device that the image knows");
    system::run("ip", &["link", "set", "eth0", "up"]).map(drop)
}

fn assume() -> Result<Ipv4Addr> {
    system::run("ip", &["address", "add", &format!("{GUEST}/24"), "dev", "eth0"])?;
    system::run("ip", &["route", "add", "default", "via", GATEWAY]).map(|_| GUEST)
}
