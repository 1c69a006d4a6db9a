//! The firewall, then the interfaces: DHCP on the first, and on the second the address that `secmpi vm` gave.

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

pub(crate) fn start(host: &Host) -> Result<()> {
    system::output(Command::new("/usr/sbin/nft").args(["-f", layout::FIREWALL])).context("cannot load the firewall")?;
    system::run("ip", &["link", "set", "lo", "up"])?;
    let mut address = lease()?;
    if let Some(given) = host.setting("address") {
        address = given.parse().context("the host gave no valid address")?;
        system::run("ip", &["address", "add", &format!("{address}/24"), "dev", "eth1"])?;
        system::run("ip", &["link", "set", "eth1", "up"])?;
    }
    let name = host.setting("name").unwrap_or_else(|| format!("ip-{address}").replace('.', "-"));
    let plain = name.starts_with(char::is_alphabetic) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    ensure!(plain, "the host gave no valid name");
    rustix::system::sethostname(name.as_bytes())?;
    system::write("/etc/hosts", &format!("127.0.0.1 localhost\n::1 localhost\n{address} {name}\n"))
}

/// The client ends once it has a lease, so that nothing of root's reads the host's packets during a job.
fn lease() -> Result<Ipv4Addr> {
    let appeared = (0..2400).any(|_| {
        Path::new("/sys/class/net/eth0").exists() || {
            sleep(Duration::from_millis(50));
            false
        }
    });
    ensure!(appeared, "this machine has no network device that the image knows");
    system::run("ip", &["link", "set", "eth0", "up"])?;
    let tries = ["-t", "60", "-T", "2"];
    let options = ["-f", "-q", "-n", "-i", "eth0", "-O", "mtu", "-s", layout::DHCP_SCRIPT];
    system::run("udhcpc", &[&options[..], &tries].concat()).context("DHCP gave no address")?;
    Ok(fs::read_to_string(LEASED_ADDRESS).context("cannot apply the DHCP lease")?.trim().parse()?)
}
