//! All that the plug-in exports. When it is preloaded, these stand in front of UCX's functions of the same names,
//! and leave UCX no way between nodes but sectcp and the job's private network.

use crate::complain::complain;
use crate::job::Job;
use crate::ucx::Library;
use crate::ucx::abi::{
    COMPONENT_ATTR_FLAGS, COMPONENT_ATTR_NAME, COMPONENT_FLAG_CM, ComponentAttr, ERR_UNSUPPORTED, Handle, OK, Status,
};
use crate::{devices, register};
use secmpi_proto::rank::{ALL_TRANSPORTS, SOCKET_VARIABLE};
use std::ffi::{CStr, c_uint};

/// Components that move data within one machine only, and tcp, whose memory domain sectcp uses.
const ALLOWED: [&CStr; 14] = [
    c"tcp",
    c"self",
    c"sysv",
    c"posix",
    c"cma",
    c"knem",
    c"xpmem",
    c"cuda_cpy",
    c"cuda_ipc",
    c"gdr_copy",
    c"rocm_cpy",
    c"rocm_ipc",
    c"ze_cpy",
    c"ze_ipc",
];

/// Lists the allowed components, with sectcp registered. If that fails UCX gets none, rather than those in clear.
///
/// # Safety
/// As for UCX's function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_query_components(list: *mut *mut Handle, count: *mut c_uint) -> Status {
    type Query = unsafe extern "C" fn(*mut *mut Handle, *mut c_uint) -> Status;
    // SAFETY: the arguments are the caller's, and on success UCX has set both.
    unsafe {
        let Some(query) = register::once().then(|| real::<Query>(c"uct_query_components")).flatten() else {
            return ERR_UNSUPPORTED;
        };
        let status = query(list, count);
        if status == OK {
            let components = std::slice::from_raw_parts_mut(*list, *count as usize);
            let allowed: Vec<Handle> = components.iter().copied().filter(|&component| is_allowed(component)).collect();
            components[..allowed.len()].copy_from_slice(&allowed);
            *count = allowed.len() as c_uint;
        }
        status
    }
}

unsafe fn is_allowed(component: Handle) -> bool {
    let mut attr = ComponentAttr::default();
    attr.field_mask = COMPONENT_ATTR_NAME;
    // SAFETY: UCX has just listed the component.
    let named = unsafe { uct_component_query(component, &mut attr) } == OK;
    // SAFETY: UCX lists its components as it starts, which is when a program must leave the environment alone.
    named && CStr::from_bytes_until_nul(&attr.name).is_ok_and(|name| unsafe { admit(name) })
}

/// From UCX 1.18 on, `cuda_ipc` can cross machines, over multi-node NVLink. UCX reads the setting after this listing.
///
/// # Safety
/// No other thread uses the environment.
unsafe fn admit(name: &CStr) -> bool {
    const CROSS_MACHINES: &CStr = c"UCX_CUDA_IPC_ENABLE_MNNVL";
    // SAFETY: the strings are terminated. By the contract, the environment may be changed.
    let confine = || unsafe {
        let value = libc::getenv(CROSS_MACHINES.as_ptr());
        !value.is_null() && CStr::from_ptr(value) == c"n"
            || libc::setenv(CROSS_MACHINES.as_ptr(), c"n".as_ptr(), 1) == 0
    };
    ALLOWED.contains(&name) && (name != c"cuda_ipc" || confine())
}

/// Hides connection managers, which speak in clear.
///
/// # Safety
/// As for UCX's function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_component_query(component: Handle, attr: *mut ComponentAttr) -> Status {
    type Query = unsafe extern "C" fn(Handle, *mut ComponentAttr) -> Status;
    // SAFETY: the arguments are the caller's, and the flags exist if the mask names them.
    unsafe {
        let status = real::<Query>(c"uct_component_query").map_or(ERR_UNSUPPORTED, |query| query(component, attr));
        if (*attr).field_mask & COMPONENT_ATTR_FLAGS != 0 {
            (*attr).flags &= !COMPONENT_FLAG_CM;
        }
        status
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn uct_cm_open() -> Status {
    complain("UCX's connection managers speak in clear, so they are off; connect by worker address instead");
    ERR_UNSUPPORTED
}

/// UCX offers shared memory between processes with the same system ID, which it takes from the kernel's boot ID.
/// Nodes that share a kernel, or were restored from one snapshot, have the same; their keys differ.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_get_system_id() -> u64 {
    match Job::get() {
        Ok(job) => u64::from_le_bytes(*job.node_key().0.first_chunk().expect("a key has 32 bytes")),
        // SAFETY: this is the function's type.
        Err(_) => unsafe { real::<extern "C" fn() -> u64>(c"ucs_get_system_id") }.map_or(0, |system_id| system_id()),
    }
}

/// Called when UCX 1.22 or later loads the plug-in from `UCX_PLUGIN_PATH`.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_module_global_init() -> Status {
    if register::once() { OK } else { ERR_UNSUPPORTED }
}

/// # Safety
/// `T` is the type of UCX's function `name`.
unsafe fn real<T: Copy>(name: &CStr) -> Option<T> {
    // SAFETY: by this function's contract.
    Library::loaded().and_then(|library| unsafe { library.get(name) }).inspect_err(|error| complain(error)).ok()
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: unsafe extern "C" fn() = choose_transports;

/// In a job all transports that remain are safe, and `UCX_TLS=sectcp` should not cost a node its shared memory.
/// A list that only denies some is kept, for those who must avoid `cma`, say.
///
/// # Safety
/// The process has no other thread, as when the loader sets up a preloaded library.
unsafe extern "C" fn choose_transports() {
    if std::env::var_os(SOCKET_VARIABLE).is_none() {
        return;
    }
    // SAFETY: by this function's contract.
    unsafe { devices::take_setting() };
    let Ok(wanted) = std::env::var("UCX_TLS") else { return };
    let kept = wanted.starts_with('^') && !wanted.contains("sectcp");
    if !kept {
        // SAFETY: as above.
        unsafe { libc::setenv(c"UCX_TLS".as_ptr(), ALL_TRANSPORTS.as_ptr(), 1) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn network_components_are_refused_and_cuda_ipc_stays_within_its_machine() {
        // SAFETY: no other test of this crate uses the environment.
        let admitted = [c"ib", c"rdmacm", c"ugni", c"posix", c"cuda_ipc"].map(|name| unsafe { admit(name) });
        assert_eq!(admitted, [false, false, false, true, true]);
        assert_eq!(std::env::var("UCX_CUDA_IPC_ENABLE_MNNVL").unwrap(), "n");
    }
}
