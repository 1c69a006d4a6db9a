//! Loading libfabric, and the few functions that it exports.

use std::ffi::{CStr, c_char, c_int, c_void};

use anyhow::{Result, bail, ensure};

use super::abi::{Context, Fabric, FabricAttr, Info};

const NAME: &CStr = c"libfabric.so.1";

/// The library is never unloaded, so these stay valid.
#[derive(Clone, Copy)]
pub(super) struct Library {
    pub getinfo: unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const Info, *mut *mut Info) -> c_int,
    pub dupinfo: unsafe extern "C" fn(*const Info) -> *mut Info,
    pub freeinfo: unsafe extern "C" fn(*mut Info),
    pub fabric: unsafe extern "C" fn(*mut FabricAttr, *mut *mut Fabric, Context) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    pub fn load() -> Result<Self> {
        // SAFETY: the name is a C string. This process exists to run that library's code.
        let handle = unsafe { libc::dlopen(NAME.as_ptr(), libc::RTLD_NOW) };
        if handle.is_null() {
            // SAFETY: after a failure, `dlerror` returns a C string.
            let why = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
            bail!("cannot load libfabric ({why}): install it, or name its directory in LD_LIBRARY_PATH");
        }
        // SAFETY: the handle is open, and each field has the type that libfabric's headers give its function.
        unsafe {
            Ok(Self {
                getinfo: function(handle, c"fi_getinfo")?,
                dupinfo: function(handle, c"fi_dupinfo")?,
                freeinfo: function(handle, c"fi_freeinfo")?,
                fabric: function(handle, c"fi_fabric")?,
                strerror: function(handle, c"fi_strerror")?,
            })
        }
    }

    pub fn describe(&self, error: c_int) -> String {
        // SAFETY: the function returns a static C string for any number.
        unsafe { CStr::from_ptr((self.strerror)(error.saturating_abs())) }.to_string_lossy().into_owned()
    }

    /// Makes an error of a negative status, which the function `call` has returned.
    pub fn check(&self, call: &str, status: c_int) -> Result<()> {
        ensure!(status >= 0, "{call}: {}", self.describe(status));
        Ok(())
    }
}

/// # Safety
/// `handle` is an open library, and `F` is the type of a pointer to its function `name`.
unsafe fn function<F>(handle: *mut c_void, name: &CStr) -> Result<F> {
    // SAFETY: by this function's contract.
    let address = unsafe { libc::dlsym(handle, name.as_ptr()) };
    ensure!(!address.is_null(), "this libfabric has no {}", name.to_string_lossy());
    // SAFETY: by this function's contract.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}
