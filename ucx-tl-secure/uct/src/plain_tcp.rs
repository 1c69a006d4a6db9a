//! UCX's own tcp, which is left only on the job's private network, and only towards ranks that lack sectcp.
//!
//! A rank with sectcp sets a spare bit in its tcp address, which UCX ignores, and finds no address with that bit
//! reachable. So UCP gives tcp no lane between two such ranks.

use crate::complain::complain;
use crate::job::Job;
use crate::ucx::abi::{
    BaseIface, Device, ERR_NO_DEVICE, ERR_UNSUPPORTED, Function, Handle, IfaceParams, OK, ReachableParams, Status, Tl,
};
use crate::ucx::{InternalOps, Ucx, reachability_slot};
use crate::{devices, query};
use std::ffi::{CStr, c_int, c_uint};
use std::mem::{replace, transmute};
use std::sync::OnceLock;

/// The private network's device, and its name for UCP, which gives two transports of one name the same address.
const DEVICE: &CStr = c"secmpi0";
const ALIAS: &CStr = c"private";
/// In the flags that begin `uct_tcp_device_addr_t`. The address family and the address follow.
const HAS_SECTCP: u8 = 0x80;

type QueryDevices = unsafe extern "C" fn(Handle, *mut *mut Device, *mut c_uint) -> Status;
type Open = unsafe extern "C" fn(Handle, Handle, *mut IfaceParams, Handle, *mut *mut BaseIface) -> Status;
type GetAddress = unsafe extern "C" fn(*mut BaseIface, *mut u8) -> Status;
type IsReachable = unsafe extern "C" fn(*mut BaseIface, *const u8, *const u8) -> c_int;
type IsReachableV2 = unsafe extern "C" fn(*mut BaseIface, *const ReachableParams) -> c_int;

static TRANSPORT: OnceLock<(QueryDevices, Open)> = OnceLock::new();
static INTERFACE: OnceLock<Original> = OnceLock::new();

/// What all of tcp's interfaces have in their tables.
struct Original {
    device_address: GetAddress,
    is_reachable: IsReachable,
    is_reachable_v2: Option<IsReachableV2>,
    /// The address of our copy of the internal table.
    internal_ops: usize,
}

/// # Safety
/// `tl` is tcp's, and UCX is not yet using it.
pub(crate) unsafe fn confine(tl: &mut Tl) {
    let query = replace(&mut tl.query_devices, query_devices as Function);
    let open = replace(&mut tl.iface_open, open as Function);
    // SAFETY: these are the functions' types.
    TRANSPORT
        .get_or_init(|| unsafe { (transmute::<Function, QueryDevices>(query), transmute::<Function, Open>(open)) });
}

fn transport() -> Option<&'static (QueryDevices, Open)> {
    TRANSPORT.get().filter(|_| Job::get().is_ok_and(|job| job.has_private_network))
}

unsafe extern "C" fn query_devices(md: Handle, list: *mut *mut Device, count: *mut c_uint) -> Status {
    let Some((query, _)) = transport() else { return ERR_NO_DEVICE };
    // SAFETY: the arguments are UCX's, and on success tcp has listed `count` devices.
    unsafe {
        let status = query(md, list, count);
        if status == OK && *count > 0 {
            let devices = std::slice::from_raw_parts_mut(*list, *count as usize);
            let found = devices.iter().position(|device| device.name.starts_with(DEVICE.to_bytes_with_nul()));
            devices.swap(0, found.unwrap_or(0));
            devices[0].name[..=ALIAS.count_bytes()].copy_from_slice(ALIAS.to_bytes_with_nul());
            *count = found.is_some().into();
        }
        status
    }
}

unsafe extern "C" fn open(
    md: Handle,
    worker: Handle,
    params: *mut IfaceParams,
    config: Handle,
    out: *mut *mut BaseIface,
) -> Status {
    let (Some((_, open)), Ok(ucx)) = (transport(), Ucx::get()) else { return ERR_UNSUPPORTED };
    // SAFETY: the arguments are UCX's. The parameters' size differs by version, so they are changed for the call and
    // not copied; they hold a name that was listed at run time. An interface has its own copy of the public table.
    unsafe {
        if CStr::from_ptr((*params).dev_name) != ALIAS {
            return ERR_NO_DEVICE;
        }
        let alias = replace(&mut (*params).dev_name, DEVICE.as_ptr());
        let status = open(md, worker, params, config, out);
        (*params).dev_name = alias;
        if status != OK {
            return status;
        }
        let iface = *out;
        let original = INTERFACE.get_or_init(|| Original::of(ucx, iface));
        if !original.is_on_private_network(iface) {
            transmute::<Function, unsafe extern "C" fn(*mut BaseIface)>((*iface).ops.iface_close)(iface);
            complain("this process has left its job's sandbox, so tcp would be in clear");
            return ERR_NO_DEVICE;
        }
        if Job::get().is_ok_and(devices::is_declined) {
            return OK;
        }
        (*iface).ops.iface_get_device_address = device_address as Function;
        (*iface).ops.iface_is_reachable = is_reachable as Function;
        (*iface).internal_ops = original.internal_ops as *const Function;
    }
    OK
}

impl Original {
    /// # Safety
    /// `iface` is tcp's, and unchanged.
    unsafe fn of(ucx: &Ucx, iface: *const BaseIface) -> Self {
        // SAFETY: these are the functions' types. The internal table lies amid libuct's data, and what is copied from
        // beyond its end is never called.
        unsafe {
            let InternalOps(internal) = Box::leak(Box::new(InternalOps((*iface).internal_ops.cast::<[_; _]>().read())));
            let replaced = reachability_slot(ucx).map(|slot| replace(&mut internal[slot], is_reachable_v2 as Function));
            Self {
                device_address: transmute::<Function, GetAddress>((*iface).ops.iface_get_device_address),
                is_reachable: transmute::<Function, IsReachable>((*iface).ops.iface_is_reachable),
                is_reachable_v2: replaced.map(|function| transmute::<Function, IsReachableV2>(function)),
                internal_ops: internal.as_ptr() as usize,
            }
        }
    }

    /// # Safety
    /// `iface` is tcp's.
    unsafe fn is_on_private_network(&self, iface: *mut BaseIface) -> bool {
        let mut address = [0; 64];
        // SAFETY: UCP has room for no longer a device address.
        let status = unsafe { (self.device_address)(iface, address.as_mut_ptr()) };
        status == OK && address.starts_with(&[0, libc::AF_INET as u8, 198, 18])
    }
}

unsafe extern "C" fn device_address(iface: *mut BaseIface, out: *mut u8) -> Status {
    // SAFETY: the arguments are UCX's, and the address has its flags.
    unsafe {
        let status = INTERFACE.get().map_or(ERR_UNSUPPORTED, |original| (original.device_address)(iface, out));
        *out |= HAS_SECTCP;
        status
    }
}

/// # Safety
/// `device` is null, or a device address of tcp's.
unsafe fn original_for(device: *const u8) -> Option<&'static Original> {
    // SAFETY: by this function's contract.
    INTERFACE.get().filter(|_| unsafe { device.as_ref() }.is_some_and(|flags| flags & HAS_SECTCP == 0))
}

unsafe extern "C" fn is_reachable(iface: *mut BaseIface, device: *const u8, address: *const u8) -> c_int {
    // SAFETY: the arguments are UCX's.
    unsafe { original_for(device).map_or(0, |original| (original.is_reachable)(iface, device, address)) }
}

unsafe extern "C" fn is_reachable_v2(iface: *mut BaseIface, params: *const ReachableParams) -> c_int {
    // SAFETY: the arguments are UCX's.
    unsafe {
        let original = original_for(query::addresses(&(*params).peer).0).and_then(|original| original.is_reachable_v2);
        original.map_or(0, |is_reachable| is_reachable(iface, params))
    }
}
