//! Reading an environment without allocating.

use std::ffi::{CStr, c_char};

unsafe extern "C" {
    /// `setenv` and `putenv` change it.
    static mut environ: *const *const c_char;
}

/// This process's environment.
pub(crate) fn current() -> *const *const c_char {
    // SAFETY: the C library defines the variable; it is read as its own `getenv` reads it.
    unsafe { environ }
}

/// The strings of an environment.
///
/// # Safety
/// `list` is null, or a null-terminated array of C strings that outlive `'a`.
pub(crate) unsafe fn entries<'a>(list: *const *const c_char) -> impl Iterator<Item = &'a CStr> + Clone {
    // SAFETY: by the contract, every slot up to the first null one can be read.
    (0..).map_while(move |at| unsafe {
        (!list.is_null() && !(*list.add(at)).is_null()).then(|| CStr::from_ptr(*list.add(at)))
    })
}

/// The value of the variable `name`.
///
/// # Safety
/// As for `getenv`: nothing changes the environment during the call, or that variable during `'a`.
pub(crate) unsafe fn find<'a>(name: &[u8]) -> Option<&'a CStr> {
    // SAFETY: `environ` has that form, and by the contract its strings last for `'a`.
    unsafe { entries(current()) }.find(|entry| name_of(entry) == name).map(value_of)
}

pub(crate) fn name_of(entry: &CStr) -> &[u8] {
    entry.to_bytes().split(|&byte| byte == b'=').next().unwrap_or_default()
}

pub(crate) fn value_of(entry: &CStr) -> &CStr {
    &entry[(name_of(entry).len() + 1).min(entry.count_bytes())..]
}
