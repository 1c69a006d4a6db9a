//! What the agent finds out about its node.

use std::ffi::CStr;
use std::net::IpAddr;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use secmpi_proto::control::Facts;
use secmpi_proto::routes::{Address, MAX_ADDRESSES};

/// File systems that send files over the network, by the numbers of `statfs`.
const NETWORK_FILE_SYSTEMS: [(u32, &str); 7] = [
    (0x6969, "NFS"),
    (0xff53_4d42, "SMB"),
    (0xfe53_4d42, "SMB"),
    (0x0bd0_0bd0, "Lustre"),
    (0x4750_4653, "GPFS"),
    (0x1983_0326, "BeeGFS"),
    (0x00c3_6400, "Ceph"),
];
const MEMORY_FILE_SYSTEMS: [u32; 2] = [0x0102_1994, 0x8584_58f6];

pub(crate) fn gather(directory: &Path, port: Option<u16>) -> Result<Facts> {
    Ok(Facts {
        directory: directory.to_owned(),
        addresses: addresses().context("cannot list the node's addresses")?,
        port,
        boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id").context("cannot read /proc")?,
        processors: std::thread::available_parallelism().map_or(1, usize::from),
    })
}

/// Ways in which the job's data could leave memory in clear.
pub(crate) fn warnings(work: &Path, private: &Path) -> Vec<String> {
    let kind = |path| rustix::fs::statfs(path).map_or(0, |found| found.f_type as u32);
    let swaps = fs::read_to_string("/proc/swaps").unwrap_or_default();
    describe_risks(kind(work), kind(private), &swaps)
}

fn describe_risks(work: u32, private: u32, swaps: &str) -> Vec<String> {
    let network = NETWORK_FILE_SYSTEMS.iter().find(|(number, _)| *number == work).map(|(_, name)| {
        format!("the working directory is on {name}, whose traffic is not protected; use --stage-in and --stage-out")
    });
    let disk = (!MEMORY_FILE_SYSTEMS.contains(&private))
        .then(|| "the job's private directory is not in memory; mount /dev/shm without noexec".to_owned());
    let swap = (swaps.lines().count() > 1)
        .then(|| "swap is on, so the job's memory may be written to disk; turn it off with swapoff -a".to_owned());
    [network, disk, swap].into_iter().flatten().collect()
}

fn addresses() -> io::Result<Vec<Address>> {
    let mut first = std::ptr::null_mut();
    // SAFETY: the list is read only between the call that makes it and the call that frees it.
    let mut found: Vec<Address> = unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return Err(io::Error::last_os_error());
        }
        let entries = std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref());
        let found = entries.filter_map(|entry| address(entry)).collect();
        libc::freeifaddrs(first);
        found
    };
    found.sort_by_key(Address::is_host_local);
    found.truncate(MAX_ADDRESSES);
    Ok(found)
}

/// # Safety
/// `entry` comes from `getifaddrs`.
unsafe fn address(entry: &libc::ifaddrs) -> Option<Address> {
    // SAFETY: by the contract, the name is a C string and the addresses are null or valid.
    let (device, ip, mask) = unsafe { (CStr::from_ptr(entry.ifa_name), ip(entry.ifa_addr)?, ip(entry.ifa_netmask)?) };
    let prefix = match mask {
        IpAddr::V4(mask) => mask.to_bits().leading_ones(),
        IpAddr::V6(mask) => mask.to_bits().leading_ones(),
    };
    let link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let usable = entry.ifa_flags & libc::IFF_UP as u32 != 0 && !ip.is_loopback() && !link_local;
    usable.then(|| Address { device: device.to_string_lossy().into_owned(), ip, prefix: prefix as u8 })
}

/// # Safety
/// `address` is null, or a socket address of the family that it states.
unsafe fn ip(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: by the contract.
    unsafe {
        match libc::c_int::from(address.as_ref()?.sa_family) {
            libc::AF_INET => Some((*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into()),
            libc::AF_INET6 => Some((*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into()),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nfs_a_disk_and_swap_are_each_warned_of() {
        let (ext4, tmpfs, nfs, heading) = (0xef53, 0x0102_1994, 0x6969, "Filename Type Size\n");
        assert!(describe_risks(ext4, tmpfs, heading).is_empty());
        let risks = describe_risks(nfs, ext4, &format!("{heading}/swapfile file 1024\n"));
        assert!(risks[0].contains("on NFS") && risks[1].contains("not in memory") && risks[2].contains("swap is on"));
    }
}
