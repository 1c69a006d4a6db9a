//! Launchers get the job's name for the node, so that they cannot take two hosts with like names for one.

use std::ffi::{c_char, c_int};

use crate::next::{fail, next};
use crate::node;

#[unsafe(no_mangle)]
unsafe extern "C" fn gethostname(buffer: *mut c_char, length: usize) -> c_int {
    match node::daemon().map(|node| node.name.as_bytes_with_nul()) {
        Some(name) if name.len() > length => fail(libc::ENAMETOOLONG),
        Some(name) => {
            // SAFETY: the caller's buffer has `length` bytes.
            unsafe { buffer.copy_from_nonoverlapping(name.as_ptr().cast(), name.len()) };
            0
        }
        // SAFETY: the arguments and the type are gethostname's.
        None => unsafe { next!(gethostname: fn(*mut c_char, usize) -> c_int)(buffer, length) },
    }
}
