//! What the agent finds out about its node.

use std::net::IpAddr;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::{net::if_::InterfaceFlags, sys::socket::SockaddrStorage};
use secmpi_proto::plan::Facts;
use secmpi_proto::routes::{Address, MAX_ADDRESSES};
use secmpi_sandbox::{Ability, Interface, Isolation};
use secmpi_wire::Suite;

pub(crate) fn gather(port: u16, ability: &Ability, runtime_dir: Option<&Path>) -> Result<Facts> {
    let is_bare = ability.isolation == Isolation::Bare;
    Ok(Facts {
        hostname: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        addresses: addresses().context("cannot list the node's addresses")?,
        port,
        boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id").context("cannot read /proc")?,
        processors: std::thread::available_parallelism().map_or(1, usize::from),
        fastest_suite: Suite::fastest_here(),
        obstacle: (ability.isolation != Isolation::Full).then(|| ability.reason.clone().unwrap_or_default()),
        parent_directory: is_bare.then(|| secmpi_sandbox::bare_parent(runtime_dir)).transpose()?,
    })
}

/// Ways in which the job's data could reach a disk in clear.
pub(crate) fn warnings(is_in_memory: bool) -> Vec<String> {
    describe_risks(is_in_memory, &fs::read_to_string("/proc/swaps").unwrap_or_default())
}

fn describe_risks(is_in_memory: bool, swaps: &str) -> Vec<String> {
    let disk = (!is_in_memory).then_some("the job's private directory is not in memory; mount /dev/shm without noexec");
    let swap = (swaps.lines().count() > 1)
        .then_some("swap is on, so the job's memory may be written to disk; turn it off with `swapoff -a`");
    [disk, swap].into_iter().flatten().map(String::from).collect()
}

pub(crate) fn addresses() -> io::Result<Vec<Address>> {
    let mut found: Vec<Address> = getifaddrs()?.filter_map(address).collect();
    found.sort_by_key(Address::is_host_local);
    found.truncate(MAX_ADDRESSES);
    Ok(found)
}

/// The node's hardware interfaces, and any other that has an IPv4 address.
pub(crate) fn interfaces() -> io::Result<Vec<Interface>> {
    let mut found: Vec<Interface> = Vec::new();
    for entry in getifaddrs()?.filter(|entry| !entry.flags.contains(InterfaceFlags::IFF_LOOPBACK)) {
        // An address may have a label, such as `eth0:1`.
        let name = entry.interface_name.split(':').next().unwrap_or_default();
        let index = found.iter().position(|known| known.name == name).unwrap_or(found.len());
        if index == found.len() {
            found.push(Interface { name: name.into(), hardware_address: None, addresses: Vec::new() });
        }
        if let Some(link) = entry.address.as_ref().and_then(SockaddrStorage::as_link_addr) {
            found[index].hardware_address =
                link.addr().filter(|bytes| link.halen() == bytes.len() && is_unicast(bytes));
        } else if let Some(Address { ip: IpAddr::V4(ip), prefix, .. }) = address(entry) {
            found[index].addresses.push((ip, prefix));
        }
    }
    let is_hardware = |name: &str| Path::new("/sys/class/net").join(name).join("device").exists();
    found.retain(|interface| !interface.addresses.is_empty() || is_hardware(&interface.name));
    found.sort_by_key(|interface| interface.addresses.is_empty());
    found.truncate(MAX_ADDRESSES);
    Ok(found)
}

/// Only such an Ethernet address can be given to a device.
fn is_unicast(address: &[u8; 6]) -> bool {
    address[0] & 1 == 0 && *address != [0; 6]
}

fn address(entry: InterfaceAddress) -> Option<Address> {
    let (ip, mask) = (ip(entry.address?)?, ip(entry.netmask?)?);
    let prefix = match mask {
        IpAddr::V4(mask) => mask.to_bits().leading_ones(),
        IpAddr::V6(mask) => mask.to_bits().leading_ones(),
    };
    let link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let usable = entry.flags.contains(InterfaceFlags::IFF_UP) && !ip.is_loopback() && !link_local;
    usable.then_some(Address { device: entry.interface_name, ip, prefix: prefix as u8 })
}

fn ip(address: SockaddrStorage) -> Option<IpAddr> {
    address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_and_swap_are_each_warned_of() {
        let heading = "Filename Type Size\n";
        assert!(describe_risks(true, heading).is_empty());
        let risks = describe_risks(false, &format!("{heading}/swapfile file 1024\n"));
        assert!(risks[0].contains("not in memory") && risks[1].contains("swap is on"));
    }
}
