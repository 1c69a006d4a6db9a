//! The bridge, and each node's link to it.

use std::fmt::Write as _;
use std::io::Write as _;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Pid;

use crate::{names, namespaces};

/// The bridge's interface index; its ports follow.
pub const BRIDGE_INDEX: usize = 1000;

/// In the hub: makes the bridge, and a veth pair from it into the network of each process.
pub fn wire(inits: &[Pid]) -> Result<()> {
    let mut script = format!("link set lo up\nlink add br0 index {BRIDGE_INDEX} type bridge mcast_snooping 0\n");
    script += "link set br0 up\n";
    for (index, init) in inits.iter().enumerate() {
        // Where both ends have the same index, the kernel takes up to a second to mark them as running.
        let (port, port_index) = (names::name(index), BRIDGE_INDEX + 1 + index);
        let peer = format!("name eth0 index {} address {} netns {}", BRIDGE_INDEX - 1, mac(index), init.as_raw_pid());
        writeln!(script, "link add {port} index {port_index} master br0 up type veth peer {peer}")?;
    }
    ip(&script)
}

/// In a node: brings loopback up.
pub fn start_loopback() -> Result<()> {
    ip("link set lo up\n")
}

/// In a node: configures `eth0` and waits until it runs, since UCX skips a device that does not.
pub fn join(index: usize, count: usize) -> Result<()> {
    // Link-local addresses would only add router solicitations, which the bridge floods. IPv6 may be absent.
    let _ = std::fs::write("/proc/sys/net/ipv6/conf/eth0/addr_gen_mode", "1");
    let mut script = format!("address add {}/16 dev eth0\nlink set eth0 up\n", names::address(index));
    // All namespaces share one ARP table of 1,024 entries, which 33 nodes would fill. Permanent entries do not count.
    for peer in (0..count).filter(|&peer| peer != index) {
        writeln!(script, "neighbour add {} lladdr {} dev eth0 nud permanent", names::address(peer), mac(peer))?;
    }
    ip(&script)?;
    let deadline = Instant::now() + Duration::from_secs(30);
    while std::fs::read_to_string("/sys/class/net/eth0/operstate")?.trim() != "up" {
        ensure!(Instant::now() < deadline, "its link did not come up");
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

fn mac(index: usize) -> String {
    let [a, b, c, d] = names::address(index).octets();
    format!("02:00:{a:02x}:{b:02x}:{c:02x}:{d:02x}")
}

fn ip(script: &str) -> Result<()> {
    namespaces::pass_on_rights()?;
    // Some systems keep it in a directory that is not on an ordinary user's PATH.
    let program = ["/usr/sbin/ip", "/sbin/ip"].into_iter().find(|path| Path::new(path).exists()).unwrap_or("ip");
    let mut ip = Command::new(program)
        .args(["-batch", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot run `ip`; install the package iproute2")?;
    // If it stops reading, its own message says why.
    let _ = ip.stdin.take().map(|mut stdin| stdin.write_all(script.as_bytes()));
    let output = ip.wait_with_output()?;
    ensure!(
        output.status.success(),
        "cannot set up the network (it needs the kernel modules veth and bridge): {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
