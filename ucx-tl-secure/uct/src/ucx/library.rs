//! Finds UCX's functions at run time, so that one plug-in serves whichever UCX a program loads, or none.

use super::abi::{AmCallback, BaseIface, Function, Handle, IfaceAttr, IfaceOps, IfaceParams, Status, Tl};
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ops::RangeInclusive;
use std::sync::OnceLock;

/// The minor versions of UCX 1 that `abi` describes. All but one have been run.
const KNOWN: RangeInclusive<u32> = 13..=22;
const NEVER_RUN: u32 = 21;

/// The loaded libuct, and through it libucs.
#[derive(Clone, Copy)]
pub(crate) struct Library(Handle);

impl Library {
    #[cfg(not(feature = "linked"))]
    pub(crate) fn loaded() -> Result<Self, String> {
        // SAFETY: with RTLD_NOLOAD no code runs. The handle is never closed, which keeps our registration alive.
        let handle = unsafe { libc::dlopen(c"libuct.so.0".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        if handle.is_null() { Err("this program has not loaded UCX as libuct.so.0".into()) } else { Ok(Self(handle)) }
    }

    #[cfg(not(feature = "linked"))]
    pub(crate) fn find(self, name: &CStr) -> Option<Handle> {
        // SAFETY: the handle is open.
        Some(unsafe { libc::dlsym(self.0, name.as_ptr()) }).filter(|address| !address.is_null())
    }

    /// # Safety
    /// `T` is the symbol's type: a function pointer, or a pointer to the object.
    pub(crate) unsafe fn get<T: Copy>(self, name: &CStr) -> Result<T, String> {
        const { assert!(size_of::<T>() == size_of::<Handle>()) };
        let address = self.find(name).ok_or_else(|| format!("this UCX does not export {}", name.to_string_lossy()))?;
        // SAFETY: by this function's contract.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }

    /// The minor version. Only libucp reports one, so it is loaded from libuct's own directory.
    #[cfg(not(feature = "linked"))]
    fn version(self) -> Result<u32, String> {
        // SAFETY: `dladdr` fills `info` for an address in a loaded library, and `ucp_get_version` has this type.
        let [major, minor, _] = unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(self.get(c"uct_query_components")?, &mut info) == 0 {
                return Err("cannot tell where libuct was loaded from".into());
            }
            let own = CStr::from_ptr(info.dli_fname).to_bytes();
            let directory = &own[..own.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1)];
            let ucp = libc::dlopen([directory, b"libucp.so.0\0"].concat().as_ptr().cast(), libc::RTLD_LAZY);
            if ucp.is_null() {
                return Err("cannot tell UCX's version, since libucp.so.0 is not beside libuct.so.0".into());
            }
            let get_version: unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint) =
                Self(ucp).get(c"ucp_get_version")?;
            let [mut major, mut minor, mut release] = [0; 3];
            get_version(&mut major, &mut minor, &mut release);
            [major, minor, release]
        };
        check_version(major, minor)
    }
}

/// UCX is part of the program.
#[cfg(feature = "linked")]
impl Library {
    pub(crate) fn loaded() -> Result<Self, String> {
        Ok(Self(std::ptr::null_mut()))
    }

    pub(crate) fn find(self, name: &CStr) -> Option<Handle> {
        crate::linked::symbols::find(name)
    }

    fn version(self) -> Result<u32, String> {
        crate::linked::symbols::version()
    }
}

fn check_version(major: u32, minor: u32) -> Result<u32, String> {
    let (first, last) = KNOWN.into_inner();
    let known = major == 1 && KNOWN.contains(&minor) && minor != NEVER_RUN;
    known.then_some(minor).ok_or_else(|| {
        format!("the layout of UCX {major}.{minor} is unknown; use UCX 1.{first} to 1.{last}, other than 1.{NEVER_RUN}")
    })
}

/// The last two arguments are read only by a UCX that was built with statistics.
type BaseInit = unsafe extern "C" fn(
    *mut BaseIface,
    Handle,
    *mut c_int,
    *const IfaceOps,
    *const Function,
    Handle,
    Handle,
    *const IfaceParams,
    *const c_void,
    Handle,
    *const u8,
) -> Status;

pub(crate) struct Ucx {
    pub(crate) library: Library,
    pub(crate) minor: u32,
    pub(crate) tcp_component: Handle,
    pub(crate) tcp_tl: *mut Tl,
    pub(crate) tl_register: unsafe extern "C" fn(Handle, *mut Tl),
    pub(crate) base_class: Handle,
    pub(crate) base_init: BaseInit,
    pub(crate) class_cleanup: unsafe extern "C" fn(Handle, *mut BaseIface, c_int),
    pub(crate) base_query: unsafe extern "C" fn(*mut BaseIface, *mut IfaceAttr),
    pub(crate) progress_enable: Function,
    pub(crate) progress_disable: unsafe extern "C" fn(*mut BaseIface, c_uint),
    pub(crate) set_am_handler: unsafe extern "C" fn(*mut BaseIface, u8, Option<AmCallback>, Handle, u32) -> Status,
    pub(crate) handle_ep_err: unsafe extern "C" fn(*mut BaseIface, Handle, Status) -> Status,
}

// SAFETY: these are addresses of functions and of objects that UCX itself shares between threads.
unsafe impl Send for Ucx {}
// SAFETY: as above.
unsafe impl Sync for Ucx {}

impl Ucx {
    pub(crate) fn get() -> Result<&'static Self, &'static str> {
        static UCX: OnceLock<Result<Ucx, String>> = OnceLock::new();
        UCX.get_or_init(Self::resolve).as_ref().map_err(String::as_str)
    }

    fn resolve() -> Result<Self, String> {
        let library = Library::loaded()?;
        let minor = library.version()?;
        // SAFETY: each field has the type that the known versions declare for the symbol.
        unsafe {
            Ok(Self {
                library,
                minor,
                tcp_component: library.get(c"uct_tcp_component")?,
                tcp_tl: library.get(c"uct_tcp_tl")?,
                tl_register: library.get(c"uct_tl_register")?,
                base_class: library.get(c"uct_base_iface_t_class")?,
                base_init: library.get(c"uct_base_iface_t_init")?,
                class_cleanup: library.get(c"ucs_class_call_cleanup_chain")?,
                base_query: library.get(c"uct_base_iface_query")?,
                progress_enable: library.get(c"uct_base_iface_progress_enable")?,
                progress_disable: library.get(c"uct_base_iface_progress_disable")?,
                set_am_handler: library.get(c"uct_iface_set_am_handler")?,
                handle_ep_err: library.get(c"uct_iface_handle_ep_err")?,
            })
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_unknown_version_is_refused_by_name() {
        assert_eq!(super::check_version(1, 13), Ok(13));
        for (major, minor) in [(1, 12), (1, 21), (1, 23), (2, 13)] {
            assert!(
                super::check_version(major, minor).unwrap_err().contains(&format!("UCX {major}.{minor} is unknown"))
            );
        }
    }
}
