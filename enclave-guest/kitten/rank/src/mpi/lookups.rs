//! The functions of glibc that load shared libraries, of which a VM has none.
//!
//! hwloc, UCX and Rust's standard library refer to them, and the linker warns of each in a static program. `secmpi cc`
//! links these in their place. Each fails in the way that its manual page gives.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::{null, null_mut};

/// From `netdb.h`.
const HOST_NOT_FOUND: c_int = 1;

unsafe extern "C" {
    safe fn __h_errno_location() -> *mut c_int;
}

thread_local! {
    /// What the next `dlerror` returns.
    static LOAD_ERROR: Cell<*const c_char> = const { Cell::new(null()) };
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_dlopen(_file: *const c_char, _flags: c_int) -> *mut c_void {
    LOAD_ERROR.set(c"a Kitten VM cannot load shared libraries; link the library statically".as_ptr());
    null_mut()
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_dlerror() -> *const c_char {
    LOAD_ERROR.replace(null())
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_getaddrinfo(
    _host: *const c_char,
    _service: *const c_char,
    _hints: *const libc::addrinfo,
    _found: *mut *mut libc::addrinfo,
) -> c_int {
    libc::EAI_NONAME
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_gethostbyname(_host: *const c_char) -> *mut libc::hostent {
    // SAFETY: glibc gives the address of this thread's `h_errno`.
    unsafe { __h_errno_location().write(HOST_NOT_FOUND) };
    null_mut()
}

/// Success with a null result means that there is no such user.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_getpwuid_r(
    _user: libc::uid_t,
    _entry: *mut libc::passwd,
    _buffer: *mut c_char,
    _length: usize,
    found: *mut *mut libc::passwd,
) -> c_int {
    // SAFETY: by the function's contract, the caller gives a place for the result.
    unsafe { found.write(null_mut()) };
    0
}
