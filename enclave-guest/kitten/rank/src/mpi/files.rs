//! MPI-IO takes a name to mean one file for all ranks, and each VM has files of its own.

use std::ffi::{CStr, c_char, c_int, c_void};

const MODE_RDONLY: c_int = 2;

unsafe extern "C" {
    safe fn PMPI_Comm_size(ranks: c_int, size: &mut c_int) -> c_int;
    fn __real_PMPI_File_open(ranks: c_int, name: *const c_char, mode: c_int, info: c_int, file: *mut c_void) -> c_int;
}

/// Every VM has the same copy of a staged file, so reading one is sound.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_PMPI_File_open(
    ranks: c_int,
    name: *const c_char,
    mode: c_int,
    info: c_int,
    file: *mut c_void,
) -> c_int {
    let mut size = 0;
    if PMPI_Comm_size(ranks, &mut size) == 0 && size > 1 && mode & MODE_RDONLY == 0 {
        // SAFETY: by MPI's contract it is a string.
        let name = unsafe { CStr::from_ptr(name) };
        let line = format!(
            "secmpi: several ranks cannot write {name:?}, since each Kitten VM has its own: write it from one\n"
        );
        // In one piece, since every rank says it at once.
        eprint!("{line}");
        std::process::exit(1);
    }
    // SAFETY: the arguments are the caller's.
    unsafe { __real_PMPI_File_open(ranks, name, mode, info, file) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_MPI_File_open(
    ranks: c_int,
    name: *const c_char,
    mode: c_int,
    info: c_int,
    file: *mut c_void,
) -> c_int {
    // SAFETY: the arguments are the caller's.
    unsafe { __wrap_PMPI_File_open(ranks, name, mode, info, file) }
}
