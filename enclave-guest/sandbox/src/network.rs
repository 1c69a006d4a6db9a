//! The job's network namespace: loopback, and a TUN device whose other end the host program holds.

use std::fs;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, open};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::message::MAX_QUEUES;
use crate::netlink::Netlink;
use crate::spec::{Interface, Network};

/// The private network's device.
pub const DEVICE: &str = "secmpi0";
const MTU: u32 = 65520;

/// The most that Linux takes. At two minutes a try, a connection outlasts 8 hours of silence, and a connect 4.
const PATIENCE: [(&str, &str); 5] = [
    ("tcp_retries2", "255"),
    ("tcp_orphan_retries", "255"),
    ("tcp_syn_retries", "127"),
    ("tcp_synack_retries", "255"),
    ("tcp_keepalive_probes", "127"),
];

/// Moves this process to a network of its own, and returns the TUN's queues and the likenesses of the node's interfaces.
pub(crate) fn enter(network: &Network, gid: u32) -> Result<(Vec<OwnedFd>, Vec<OwnedFd>)> {
    // SAFETY: the table of descriptors is not among what is unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWUTS) }.context(
        "cannot make a network namespace (an administrator allows them with `sysctl user.max_net_namespaces=1000`)",
    )?;
    rustix::system::sethostname(network.hostname.as_bytes())
        .with_context(|| format!("{:?} cannot be a host name", network.hostname))?;
    let tun = make_tun().context(
        "cannot make a TUN device (an administrator allows them with `modprobe tun; chmod 666 /dev/net/tun`, and in \
         Docker with `--device /dev/net/tun`)",
    )?;
    configure(network).context("cannot set up the job's network")?;
    let add = |interface: &Interface| {
        add_likeness(interface).with_context(|| format!("cannot give the job an interface {}", interface.name))
    };
    let interfaces = network.interfaces.iter().map(add).collect::<Result<_>>()?;
    let ping = format!("{gid} {gid}");
    for (name, value) in PATIENCE.into_iter().chain([("ping_group_range", ping.as_str())]) {
        match fs::write(format!("/proc/sys/net/ipv4/{name}"), value) {
            // As in Docker. The network is as safe with the kernel's defaults.
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {}
            other => other.with_context(|| format!("cannot set {name} in the job's network"))?,
        }
    }
    Ok((tun, interfaces))
}

/// Makes a TUN or TAP device.
fn make_device(name: &str, flags: libc::c_int) -> io::Result<OwnedFd> {
    let device = open("/dev/net/tun", OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    // SAFETY: all zeros are a valid request.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte as _);
    request.ifr_ifru.ifru_flags = (flags | libc::IFF_NO_PI) as _;
    // SAFETY: the call takes such a request.
    let failed = unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &mut request) } != 0;
    if failed { Err(io::Error::last_os_error()) } else { Ok(device) }
}

/// Returns the device's queues.
fn make_tun() -> io::Result<Vec<OwnedFd>> {
    let processors = std::thread::available_parallelism().map_or(1, usize::from);
    let add_queue = |_| make_device(DEVICE, libc::IFF_TUN | libc::IFF_VNET_HDR | libc::IFF_MULTI_QUEUE);
    let queues: Vec<OwnedFd> = (0..processors.min(MAX_QUEUES)).map(add_queue).collect::<io::Result<_>>()?;
    let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4);
    // SAFETY: the call takes a number.
    let failed = unsafe { libc::ioctl(queues[0].as_raw_fd(), libc::TUNSETOFFLOAD, offloads) } != 0;
    if failed { Err(io::Error::last_os_error()) } else { Ok(queues) }
}

/// It is a TAP device that nobody reads, since that takes no kernel module beyond the TUN's.
fn add_likeness(interface: &Interface) -> io::Result<OwnedFd> {
    let tap = make_device(&interface.name, libc::IFF_TAP)?;
    // A persistent device goes with its namespace, in the background. Closing any other waits for the kernel.
    // SAFETY: the call takes a number.
    if unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETPERSIST, 1 as libc::c_ulong) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let netlink = Netlink::open()?;
    let device = netlink.index(&interface.name)?;
    if let Some(address) = interface.hardware_address {
        netlink.set_hardware_address(device, address)?;
    }
    if_ipv6(netlink.forgo_ipv6_address(device))?;
    for &(address, prefix) in &interface.addresses {
        netlink.add_address_without_route(device, address, prefix)?;
    }
    netlink.bring_up(device)?;
    Ok(tap)
}

/// A kernel may lack IPv6, or have it turned off.
fn if_ipv6(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EOPNOTSUPP | libc::EACCES)) => {
            Ok(())
        }
        other => other,
    }
}

fn configure(network: &Network) -> io::Result<()> {
    let netlink = Netlink::open()?;
    let (loopback, device) = (netlink.index("lo")?, netlink.index(DEVICE)?);
    netlink.bring_up(loopback)?;
    let on_interfaces = network.interfaces.iter().flat_map(|interface| &interface.addresses);
    let placed =
        Vec::from_iter(on_interfaces.map(|(address, _)| IpAddr::from(*address)).chain([network.address.into()]));
    for &alias in network.aliases.iter().filter(|alias| !alias.is_loopback() && !placed.contains(alias)) {
        if alias.is_ipv4() {
            netlink.add_address(loopback, alias, 32, libc::RT_SCOPE_HOST)?;
        } else {
            if_ipv6(netlink.add_address(loopback, alias, 128, libc::RT_SCOPE_HOST))?;
        }
    }
    netlink.set_mtu(device, MTU)?;
    if_ipv6(netlink.forgo_ipv6_address(device))?;
    netlink.add_address(device, network.address.into(), network.prefix, libc::RT_SCOPE_UNIVERSE)?;
    netlink.bring_up(device)?;
    // So that the host program sees what the job tries to reach, and can say so.
    netlink.add_default_route(device)
}
