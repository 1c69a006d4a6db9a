//! Keeps the link `/dev/shm/volume`, which software that was installed in a volume may name.
//!
//! Many job scripts begin with `rm -rf /dev/shm/*`. That must succeed, and the link must still be there afterwards.

use std::ffi::{CStr, c_char, c_int};

use crate::next::next;
use crate::node;

const LINK: &CStr = c"/dev/shm/volume";
const TARGET: &[u8] = b"/run/secmpi/volume";

/// `rm` and `find` remove files with this function.
#[unsafe(no_mangle)]
unsafe extern "C" fn unlinkat(directory: c_int, path: *const c_char, flags: c_int) -> c_int {
    let may_be_the_link = node::get().is_some() && !path.is_null() && flags & libc::AT_REMOVEDIR == 0;
    // SAFETY: unlinkat's path is a C string.
    if may_be_the_link && is_the_link(directory, unsafe { CStr::from_ptr(path) }) {
        return 0;
    }
    // SAFETY: the arguments and the type are unlinkat's.
    unsafe { next!(unlinkat: fn(c_int, *const c_char, c_int) -> c_int)(directory, path, flags) }
}

/// It allocates nothing, since a signal handler may remove files.
fn is_the_link(directory: c_int, path: &CStr) -> bool {
    if !path.to_bytes().ends_with(b"volume") {
        return false;
    }
    let mut target = [0u8; TARGET.len() + 1];
    // SAFETY: the path is a C string, and the buffer has the stated length.
    let length = unsafe { libc::readlinkat(directory, path.as_ptr(), target.as_mut_ptr().cast(), target.len()) };
    let leads_to_the_volume = usize::try_from(length).is_ok_and(|length| &target[..length] == TARGET);
    leads_to_the_volume && identity(directory, path) == identity(libc::AT_FDCWD, LINK)
}

/// The device and inode of a link itself.
fn identity(directory: c_int, path: &CStr) -> Option<(libc::dev_t, libc::ino_t)> {
    // SAFETY: zeros are a valid `stat`.
    let mut found: libc::stat = unsafe { std::mem::zeroed() };
    // SAFETY: the path is a C string, and the call fills in a `stat`.
    let status = unsafe { libc::fstatat(directory, path.as_ptr(), &mut found, libc::AT_SYMLINK_NOFOLLOW) };
    (status == 0).then_some((found.st_dev, found.st_ino))
}
