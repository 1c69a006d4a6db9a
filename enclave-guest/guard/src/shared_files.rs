//! MPI-IO takes a name to mean one file on all nodes, which it does not in a job's private or temporary directories.
//! There Open MPI would hang, or each node would write its part into a file of its own.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

use crate::node::{self, Node};

/// The same in Open MPI and MPICH.
const MODE_RDONLY: c_int = 2;

/// A pointer in Open MPI, and an `int` in MPICH.
type Communicator = usize;
type Split = unsafe extern "C" fn(Communicator, c_int, c_int, *mut Communicator) -> c_int;
type Size = unsafe extern "C" fn(Communicator, *mut c_int) -> c_int;
type Free = unsafe extern "C" fn(*mut Communicator) -> c_int;

/// Ends the process if its fellows would not open the same file. The shim calls this before `MPI_File_open`.
///
/// # Safety
/// `open` is that function in the program's MPI, and the rest are its arguments.
#[unsafe(no_mangle)]
unsafe extern "C" fn secmpi_check_open(open: *const c_void, ranks: Communicator, name: *const c_char, mode: c_int) {
    let Some(node) = node::get().filter(|_| !name.is_null()) else { return };
    // SAFETY: by the contract.
    let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()));
    let parent = std::path::absolute(path).ok().and_then(|path| path.parent()?.canonicalize().ok());
    let start = path.is_relative().then(std::env::current_dir).and_then(Result::ok);
    let directory = parent.or(start);
    let private_copy = directory.as_deref().and_then(|directory| private_copy(node, directory));
    let copy = private_copy.or_else(|| temporary_copy(directory.as_deref()?));

    // Ranks with the same view open the same file. Every node has the same copy of a staged file, so reading one is sound.
    let only_reads = mode & MODE_RDONLY != 0;
    let view = match copy {
        None => 0,
        Some(_) if only_reads => c_int::from(!path.exists()),
        Some(copy) => 1 + copy,
    };
    // SAFETY: by the contract. Opening is collective, so all of these ranks are here.
    let trouble = match unsafe { do_all_agree(open, ranks, view) } {
        Some(true) => return,
        Some(false) => "each node has its own",
        None if view == 0 || private_copy.is_none() => return,
        None => "this MPI does not tell on which nodes its ranks are",
    };
    node::refuse(&format!(
        "MPI_File_open of {path:?} by several nodes needs a directory that they share, and {trouble}: \
         make a volume with `secmpi volume create STORE`, add `--volume STORE`, and keep the file in the working directory"
    ));
}

/// The node's index, if `directory` is in its private working directory.
fn private_copy(node: &Node, directory: &Path) -> Option<c_int> {
    let private = node.directory.join("work").canonicalize().ok()?;
    node.apart.filter(|_| directory.starts_with(private))
}

/// A number that stands for the file system, if that is of a kind that no two machines share. A job's temporary
/// directories are of these kinds, and Linux gives each such file system a random ID.
fn temporary_copy(directory: &Path) -> Option<c_int> {
    let name = CString::new(directory.as_os_str().as_bytes()).ok()?;
    // SAFETY: all zeros are a valid result, the call gets a C string, and the ID consists of two numbers.
    let (kind, id) = unsafe {
        let mut found: libc::statfs = std::mem::zeroed();
        libc::statfs(name.as_ptr(), &mut found);
        (found.f_type, std::mem::transmute::<libc::fsid_t, [u32; 2]>(found.f_fsid))
    };
    let is_temporary = matches!(kind, libc::TMPFS_MAGIC | libc::OVERLAYFS_SUPER_MAGIC);
    // MPI splits a communicator only by numbers that are not negative.
    is_temporary.then_some(((id[0] ^ id[1]) % (1 << 30)) as c_int)
}

/// # Safety
/// `ranks` is a communicator of the MPI library that `function` is in, or that its library uses.
unsafe fn do_all_agree(function: *const c_void, ranks: Communicator, view: c_int) -> Option<bool> {
    // SAFETY: by the contract, and these are the functions' types in the standard.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_known = libc::dladdr(function, &mut found) != 0;
        let library =
            if is_known { libc::dlopen(found.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD) } else { null_mut() };
        let [split, size, free] =
            [c"PMPI_Comm_split", c"PMPI_Comm_size", c"PMPI_Comm_free"].map(|name| libc::dlsym(library, name.as_ptr()));
        libc::dlerror();
        let split = std::mem::transmute::<*mut c_void, Option<Split>>(split)?;
        let size = std::mem::transmute::<*mut c_void, Option<Size>>(size)?;
        let free = std::mem::transmute::<*mut c_void, Option<Free>>(free)?;
        let (mut alike, mut all, mut agreeing) = (0, 0, 0);
        let has_worked = size(ranks, &mut all) == 0
            && (all == 1
                || split(ranks, view, 0, &mut alike) == 0 && size(alike, &mut agreeing) == 0 && free(&mut alike) == 0);
        has_worked.then_some(all == 1 || agreeing == all)
    }
}
