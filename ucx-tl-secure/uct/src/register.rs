//! Puts sectcp into UCX's tcp component, beside what is left of tcp itself.
//!
//! Borrowing that component's memory domain avoids the structures that change in most releases of UCX.

use crate::complain::complain;
use crate::config::{self, Config};
use crate::ucx::Ucx;
use crate::ucx::abi::{
    self, DEVICE_TYPE_NET, ERR_NO_DEVICE, ERR_NO_MEMORY, Function, Handle, OK, SYS_DEVICE_UNKNOWN, Status, Tl,
};
use crate::{devices, iface, plain_tcp};
use std::ffi::c_uint;
use std::sync::OnceLock;

/// Whether sectcp is registered. The first call tries, and says why if it cannot.
pub(crate) fn once() -> bool {
    static REGISTERED: OnceLock<bool> = OnceLock::new();
    *REGISTERED.get_or_init(|| register().inspect_err(|error| complain(error)).is_ok())
}

fn register() -> Result<(), String> {
    let ucx = Ucx::get()?;
    iface::Tables::get()?;
    let tl = Tl {
        name: *b"sectcp\0\0\0\0",
        query_devices: query_devices as Function,
        iface_open: iface::open as Function,
        config_name: c"sectcp transport".as_ptr(),
        config_prefix: c"SECTCP_".as_ptr(),
        config_table: config::table(ucx)?.leak().as_ptr(),
        config_size: size_of::<Config>(),
        rest: [0; 8],
    };
    // SAFETY: `uct_tcp_tl` is a writable `uct_tl_t`, UCX is not yet using it, and ours lives for ever.
    unsafe {
        if !(*ucx.tcp_tl).name.starts_with(b"tcp\0") || std::ffi::CStr::from_ptr((*ucx.tcp_tl).config_prefix) != c"TCP_"
        {
            return Err(format!("cannot confirm how UCX 1.{} describes a transport", ucx.minor));
        }
        plain_tcp::confine(&mut *ucx.tcp_tl);
        (ucx.tl_register)(ucx.tcp_component, Box::leak(Box::new(tl)));
    }
    Ok(())
}

unsafe extern "C" fn query_devices(_md: Handle, list: *mut *mut abi::Device, count: *mut c_uint) -> Status {
    let Ok(devices) = devices::list().inspect_err(|error| complain(error)) else { return ERR_NO_DEVICE };
    if devices.is_empty() {
        return ERR_NO_DEVICE;
    }
    // SAFETY: the array has room for all devices, and UCX releases it with `free`.
    unsafe {
        let array = libc::calloc(devices.len(), size_of::<abi::Device>()).cast::<abi::Device>();
        if array.is_null() {
            return ERR_NO_MEMORY;
        }
        for (out, device) in std::slice::from_raw_parts_mut(array, devices.len()).iter_mut().zip(&devices) {
            out.name[..31].iter_mut().zip(device.name.bytes()).for_each(|(out, byte)| *out = byte);
            (out.kind, out.sys_device) = (DEVICE_TYPE_NET, SYS_DEVICE_UNKNOWN);
        }
        (*list, *count) = (array, devices.len() as c_uint);
    }
    OK
}
