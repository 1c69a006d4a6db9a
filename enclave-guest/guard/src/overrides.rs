//! Open MPI's override files beat even the environment, so it reads them without the lines about forced settings.

use std::ffi::{CStr, OsStr, c_char};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;

use crate::environment;
use crate::next::{fail, next};
use crate::node::{self, Node};

const FILE_NAME_END: &[u8] = b"mca-params-override.conf";
const MAX_FILE: u64 = 4 << 20;

/// Any word counts, since the files have several syntaxes and comments within lines.
fn without_forced(node: &Node, text: &[u8]) -> Vec<u8> {
    let is_forced = |word: &[u8]| {
        [b"OMPI_MCA_", b"PRTE_MCA_"]
            .iter()
            .any(|prefix| environment::forced(node, &[&prefix[..], word].concat()).is_some())
    };
    let is_free = |line: &&[u8]| !line.split(|&byte| !byte.is_ascii_alphanumeric() && byte != b'_').any(is_forced);
    text.split_inclusive(|&byte| byte == b'\n').filter(is_free).flatten().copied().collect()
}

fn filtered_copy(node: &Node, path: &CStr) -> io::Result<File> {
    let mut text = Vec::new();
    File::open(OsStr::from_bytes(path.to_bytes()))?.take(MAX_FILE + 1).read_to_end(&mut text)?;
    if text.len() as u64 > MAX_FILE {
        return Err(io::Error::from_raw_os_error(libc::EFBIG));
    }
    // SAFETY: the name is a C string, and a descriptor that is returned has no other owner.
    let mut copy = match unsafe { libc::memfd_create(c"overrides".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => return Err(io::Error::last_os_error()),
        // SAFETY: as above.
        fd => unsafe { File::from_raw_fd(fd) },
    };
    copy.write_all(&without_forced(node, &text))?;
    copy.rewind()?;
    Ok(copy)
}

macro_rules! open_function {
    ($name:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(path: *const c_char, mode: *const c_char) -> *mut libc::FILE {
            // SAFETY: the arguments and the type are fopen's.
            unsafe {
                let reads_overrides =
                    !path.is_null() && CStr::from_ptr(path).to_bytes().ends_with(FILE_NAME_END) && CStr::from_ptr(mode) == c"r";
                match node::get().filter(|_| reads_overrides).map(|node| filtered_copy(node, CStr::from_ptr(path))) {
                    None => next!($name: fn(*const c_char, *const c_char) -> *mut libc::FILE)(path, mode),
                    Some(Ok(copy)) => libc::fdopen(copy.into_raw_fd(), mode),
                    Some(Err(error)) => {
                        fail(error.raw_os_error().unwrap_or(libc::EIO));
                        std::ptr::null_mut()
                    }
                }
            }
        }
    };
}
open_function!(fopen);
open_function!(fopen64);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_file_is_refused() {
        let error = filtered_copy(&Node::parse(b""), c"/dev/zero").unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EFBIG));
    }

    #[test]
    fn only_lines_about_forced_settings_are_dropped() {
        let text = b"pml = ob1\n/* x */ompi_pml=ob1\n--mca pml ob1\npml_ucx_verbose = 1\ncoll = ^han";
        assert_eq!(without_forced(&Node::parse(b"force OMPI_MCA_pml=ucx"), text), b"pml_ucx_verbose = 1\ncoll = ^han");
    }
}
