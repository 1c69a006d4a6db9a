//! The firewall, then the interfaces: DHCP on the first, and on the second the address that `secmpi vm` gave.

use std::fs;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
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

/// Starts the DHCP client, which stays to renew the lease.
fn lease() -> Result<Ipv4Addr> {
    wait_for(|| fs::metadata("/sys/class/net/eth0").ok())
        .context("this machine has no network device that the image knows")?;
    system::run("ip", &["link", "set", "eth0", "up"])?;
    Command::new("/usr/bin/busybox")
        .args(["udhcpc", "-f", "-i", "eth0", "-T", "1", "-A", "1", "-O", "mtu", "-s", layout::DHCP_SCRIPT])
        .env("PATH", system::PATH)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    wait_for(|| fs::read_to_string(LEASED_ADDRESS).ok()?.strip_suffix('\n')?.parse().ok())
        .context("DHCP gave no address")
}

/// Tries for at least two minutes.
fn wait_for<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    (0..2400).find_map(|_| {
        attempt().or_else(|| {
            sleep(Duration::from_millis(50));
            None
        })
    })
}
