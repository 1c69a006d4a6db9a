//! The few requests of rtnetlink(7) that set up a network namespace.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netdevice, recv, send, socket_with};

const HEADER: usize = 16;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;
const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_REPLACE;

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub(crate) struct Netlink(OwnedFd);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Ok(Self(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?))
    }

    fn request(&self, kind: u16, flags: i32, parts: &[&[u8]]) -> io::Result<()> {
        let (body, flags) = (parts.concat(), (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16);
        let length = (HEADER + body.len()) as u32;
        let message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat();
        send(&self.0, &message, SendFlags::empty())?;
        let mut answer = [0; HEADER + 4];
        recv(&self.0, &mut answer, RecvFlags::empty())?;
        match i32::from_ne_bytes(*answer.last_chunk().expect("the error follows the header")) {
            0 => Ok(()),
            error => Err(io::Error::from_raw_os_error(-error)),
        }
    }

    pub fn index(&self, device: &str) -> io::Result<u32> {
        Ok(netdevice::name_to_index(&self.0, device)?)
    }

    fn change_link(&self, device: u32, raise: i32, attributes: &[u8]) -> io::Result<()> {
        let flags = raise.to_ne_bytes();
        self.request(libc::RTM_SETLINK, 0, &[&[0; 4], &device.to_ne_bytes(), &flags, &flags, attributes])
    }

    pub fn set_mtu(&self, device: u32, mtu: u32) -> io::Result<()> {
        self.change_link(device, 0, &attribute(libc::IFLA_MTU, &mtu.to_ne_bytes()))
    }

    pub fn set_hardware_address(&self, device: u32, address: [u8; 6]) -> io::Result<()> {
        self.change_link(device, 0, &attribute(libc::IFLA_ADDRESS, &address))
    }

    /// Without a link-local address, a device solicits no router.
    pub fn forgo_ipv6_address(&self, device: u32) -> io::Result<()> {
        let mode = attribute(libc::AF_INET6 as u16, &attribute(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]));
        self.change_link(device, 0, &attribute(libc::IFLA_AF_SPEC, &mode))
    }

    /// States the operational state too, so that the device is `RUNNING` at once.
    pub fn bring_up(&self, device: u32) -> io::Result<()> {
        self.change_link(device, libc::IFF_UP, &attribute(libc::IFLA_OPERSTATE, &[libc::IF_OPER_UP as u8]))
    }

    pub fn add_address(&self, device: u32, address: IpAddr, prefix: u8, scope: u8) -> io::Result<()> {
        let (family, octets) = match address {
            IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
            IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
        };
        let header = [family as u8, prefix, libc::IFA_F_NODAD as u8, scope];
        self.request(libc::RTM_NEWADDR, CREATE, &[&header, &device.to_ne_bytes(), &attribute(libc::IFA_LOCAL, &octets)])
    }

    /// Packets for the address's subnet still take the default route.
    pub fn add_address_without_route(&self, device: u32, address: Ipv4Addr, prefix: u8) -> io::Result<()> {
        let header = [libc::AF_INET as u8, prefix, 0, libc::RT_SCOPE_UNIVERSE];
        let local = attribute(libc::IFA_LOCAL, &address.octets());
        let flags = attribute(libc::IFA_FLAGS, &libc::IFA_F_NOPREFIXROUTE.to_ne_bytes());
        self.request(libc::RTM_NEWADDR, CREATE, &[&header, &device.to_ne_bytes(), &local, &flags])
    }

    pub fn add_default_route(&self, device: u32) -> io::Result<()> {
        let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_LINK, libc::RTN_UNICAST];
        let through = attribute(libc::RTA_OIF, &device.to_ne_bytes());
        self.request(libc::RTM_NEWROUTE, CREATE, &[&[libc::AF_INET as u8, 0, 0, 0], &kind, &[0; 4], &through])
    }
}
