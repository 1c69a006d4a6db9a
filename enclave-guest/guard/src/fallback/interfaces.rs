//! Every process sees one made-up interface beside loopback, and launchers get no name service.
//!
//! The host's own names and interfaces then cannot merge two nodes, or leave a daemon without an address.

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::net::Ipv4Addr;

use libc::{addrinfo, ifconf, ifreq};

use super::sockets::socket_address;
use crate::next::{fail, next};
use crate::node;

const INTERFACE: &CStr = c"secmpi0";
const INTERFACE_INDEX: c_int = 2;
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 0, 0);

#[unsafe(no_mangle)]
unsafe extern "C" fn getaddrinfo(
    name: *const c_char,
    service: *const c_char,
    hints: *const addrinfo,
    found: *mut *mut addrinfo,
) -> c_int {
    // SAFETY: the arguments and the type are getaddrinfo's, and an `addrinfo` of zeros asks for the defaults.
    unsafe {
        let resolve =
            next!(getaddrinfo: fn(*const c_char, *const c_char, *const addrinfo, *mut *mut addrinfo) -> c_int);
        if !node::without_network().is_some_and(|node| node.is_daemon) {
            return resolve(name, service, hints, found);
        }
        let mut numeric = hints.as_ref().copied().unwrap_or(std::mem::zeroed());
        numeric.ai_flags |= libc::AI_NUMERICHOST;
        resolve(name, service, &numeric, found)
    }
}

/// C declares this variadic; on x86-64 and AArch64 Linux a third integer or pointer is passed in the same way.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    let address = node::get().and_then(|node| node.address).filter(|_| !argument.is_null());
    // SAFETY: the request says what the argument points to; the type is ioctl's.
    unsafe {
        match (address, request) {
            (Some(address), libc::SIOCGIFCONF) => list_interfaces(&mut *argument.cast(), address),
            (Some(address), libc::SIOCGIFFLAGS..=libc::SIOCGIFINDEX)
                if CStr::from_ptr(argument.cast()) == INTERFACE =>
            {
                describe_interface(request, &mut *argument.cast(), address)
            }
            // The kernel answers these two only on an Internet socket.
            (Some(_), libc::SIOCGIFADDR | libc::SIOCGIFNETMASK) if CStr::from_ptr(argument.cast()) == c"lo" => {
                describe_interface(request, &mut *argument.cast(), Ipv4Addr::LOCALHOST)
            }
            _ => next!(ioctl: fn(c_int, c_ulong, *mut c_void) -> c_int)(fd, request, argument),
        }
    }
}

/// # Safety
/// The list's buffer is null or has the stated length.
unsafe fn list_interfaces(list: &mut ifconf, address: Ipv4Addr) -> c_int {
    let interfaces = [(c"lo", Ipv4Addr::LOCALHOST), (INTERFACE, address)];
    // SAFETY: both members of the union are the same pointer.
    let slots = unsafe { list.ifc_ifcu.ifcu_req };
    let room = if slots.is_null() { usize::MAX } else { list.ifc_len as usize / size_of::<ifreq>() };
    for (at, (name, ip)) in interfaces.into_iter().enumerate().take(room).filter(|_| !slots.is_null()) {
        // SAFETY: the slot lies within the buffer, zeros are a valid `ifreq`, and both names fit.
        unsafe {
            let mut slot: ifreq = std::mem::zeroed();
            slot.ifr_name.as_mut_ptr().copy_from_nonoverlapping(name.as_ptr(), name.count_bytes());
            slot.ifr_ifru.ifru_addr = socket_address(ip, 0);
            slots.add(at).write_unaligned(slot);
        }
    }
    list.ifc_len = (interfaces.len().min(room) * size_of::<ifreq>()) as c_int;
    0
}

fn describe_interface(request: c_ulong, answer: &mut ifreq, address: Ipv4Addr) -> c_int {
    let answer = &mut answer.ifr_ifru;
    match request {
        libc::SIOCGIFFLAGS => answer.ifru_flags = (libc::IFF_UP | libc::IFF_RUNNING) as i16,
        libc::SIOCGIFINDEX => answer.ifru_ifindex = INTERFACE_INDEX,
        libc::SIOCGIFADDR => answer.ifru_addr = socket_address(address, 0),
        libc::SIOCGIFNETMASK => answer.ifru_netmask = socket_address(NETMASK, 0),
        libc::SIOCGIFHWADDR => answer.ifru_hwaddr = libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: [0; 14] },
        libc::SIOCGIFMTU => answer.ifru_mtu = 1500,
        _ => return fail(libc::ENODEV),
    }
    0
}
