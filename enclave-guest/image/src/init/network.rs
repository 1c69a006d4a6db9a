//! The firewall, then the interfaces: the first leads to the owner, and the second has the address that `secmpi vm` gave.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::host::Host;
use crate::{layout, system};

/// Written by the DHCP script.
const LEASED_ADDRESS: &str = "/run/leased-address";
/// What QEMU's user-mode network expects. With these, a confidential guest parses no DHCP from its host.
const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const GATEWAY: &str = "10.0.2.2";

pub(crate) fn start(host: &Host, direct: bool) -> Result<()> {
    system::output(Command::new("/usr/sbin/nft").args(["-f", layout::FIREWALL])).context("cannot load the firewall")?;
    system::run("ip", &["link", "set", "lo", "up"])?;
    raise_first()?;
    let mut address = if direct { assume()? } else { lease()? };
    if let Some(given) = &host.address {
        address = given.parse().context("the host gave no valid address")?;
        system::run("ip", &["address", "add", &format!("{address}/24"), "dev", "eth1"])?;
        system::run("ip", &["link", "set", "eth1", "up"])?;
    }
    let name = host.name.clone().unwrap_or_else(|| format!("ip-{address}").replace('.', "-"));
    let plain = name.starts_with(char::is_alphabetic) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    ensure!(plain, "the host gave no valid name");
    rustix::system::sethostname(name.as_bytes())?;
    system::write("/etc/hosts", &format!("127.0.0.1 localhost\n::1 localhost\n{address} {name}\n"))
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

/// The client ends once it has a lease, so that nothing of root's reads the host's packets during a job.
fn lease() -> Result<Ipv4Addr> {
    let tries = ["-t", "60", "-T", "2"];
    let options = ["-f", "-q", "-n", "-i", "eth0", "-O", "mtu", "-s", layout::DHCP_SCRIPT];
    system::run("udhcpc", &[&options[..], &tries].concat()).context("DHCP gave no address")?;
    Ok(fs::read_to_string(LEASED_ADDRESS).context("cannot apply the DHCP lease")?.trim().parse()?)
}
