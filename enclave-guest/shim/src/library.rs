//! A shim. It exports what its real library exports; a test compares the two.
#![cfg_attr(not(clippy), no_std)]

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};

type Address = *mut c_void;
/// No function here takes more, or anything but integers and pointers, so each can be called as this.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;

const REAL_SUFFIX: &CStr = c".real";
const RTLD_NEXT: Address = usize::MAX as Address;
const RTLD_LAZY: c_int = 1;
const RTLD_NOW: c_int = 2;
const RTLD_NOLOAD: c_int = 4;

unsafe extern "C" {
    /// `setenv` and `putenv` change it.
    static mut environ: *const *const c_char;
    fn dlopen(path: *const c_char, flags: c_int) -> Address;
    fn dlsym(library: Address, name: *const c_char) -> Address;
    /// The first of the four is the path of the library that holds the address.
    fn dladdr(address: *const c_void, found: *mut [*const c_char; 4]) -> c_int;
    fn dlerror() -> *const c_char;
    fn abort() -> !;
}

#[cfg(not(clippy))]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: it takes nothing.
    unsafe { abort() }
}

/// Null if it cannot be loaded here.
fn open_real() -> Address {
    let (mut found, mut path) = ([core::ptr::null(); 4], [0; 4096]);
    // SAFETY: `dladdr` fills in a C string if it succeeds. The last byte of `path` stays zero.
    unsafe {
        if dladdr(open_real as *const c_void, &mut found) == 0 {
            return null_mut();
        }
        let bytes = CStr::from_ptr(found[0]).to_bytes().iter().chain(REAL_SUFFIX.to_bytes());
        path[..4095].iter_mut().zip(bytes).for_each(|(place, byte)| *place = *byte as c_char);
        dlopen(path.as_ptr(), RTLD_NOW)
    }
}

/// The function in `real`, or else the one that this shim hides.
///
/// # Safety
/// `real` is null or an open library, and `name` is a C string.
unsafe fn find(real: Address, name: *const c_char) -> Address {
    // SAFETY: by the contract.
    unsafe {
        let mut found = dlsym(if real.is_null() { RTLD_NEXT } else { real }, name);
        if found.is_null() {
            // Open MPI opens these for itself, outside the order that `RTLD_NEXT` follows.
            let library = if cfg!(guard) { c"libpmix.so.2" } else { c"libuct.so.0" };
            let library = dlopen(library.as_ptr(), RTLD_LAZY | RTLD_NOLOAD);
            found = if library.is_null() { library } else { dlsym(library, name) };
        }
        // The program must not find an error that is not its own.
        dlerror();
        found
    }
}

/// An allocator may call this as it starts, when `dlsym` would call that allocator.
unsafe extern "C" fn early_getenv(name: *const c_char) -> *const c_char {
    // SAFETY: the name is a C string, and the environment is null or a list of them that ends in null.
    unsafe {
        let (name, mut entry) = (CStr::from_ptr(name).to_bytes(), environ);
        while !entry.is_null() && !(*entry).is_null() {
            if let Some([b'=', value @ ..]) = CStr::from_ptr(*entry).to_bytes().strip_prefix(name) {
                return value.as_ptr().cast();
            }
            entry = entry.add(1);
        }
        core::ptr::null()
    }
}

/// For a call that comes before this library's constructor: other libraries' constructors run earlier.
///
/// # Safety
/// `name` is a C string.
unsafe fn find_early(name: *const c_char) -> Address {
    // SAFETY: by the contract.
    unsafe {
        match CStr::from_ptr(name).to_bytes() {
            b"getenv" => early_getenv as Address,
            // The guard has nothing to do until it is set up, but UCX must never start without sectcp.
            _ => find(if cfg!(guard) { null_mut() } else { open_real() }, name),
        }
    }
}

macro_rules! pass_on {
    ($($name:ident)*) => {
        $(mod $name {
            use super::*;

            pub const NAME: *const c_char = concat!(stringify!($name), "\0").as_ptr().cast();
            pub static TARGET: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
                let known = TARGET.load(Acquire);
                // SAFETY: the target is a function of this name, and gets the registers that the caller set.
                unsafe {
                    let target = if known.is_null() { find_early(NAME) } else { known };
                    core::mem::transmute::<Address, Option<Function>>(target).unwrap_or_else(|| abort())(a, b, c, d, e, f)
                }
            }
        })*

        /// Finds every target now, since later calls may come from a signal handler or after `fork`.
        extern "C" fn load() {
            let real = open_real();
            // SAFETY: the library is null or open, and each name is a C string.
            $($name::TARGET.store(unsafe { find(real, $name::NAME) }, Release);)*
        }
    };
}

#[cfg(guard)]
pass_on! {
    _exit accept bind chdir connect execv execve execvp execvpe fopen fopen64 getaddrinfo getenv gethostname getsockname
    ioctl kill posix_spawn posix_spawnp secmpi_check_open setpgid setsockopt sigaction signal socket unlinkat waitpid
}

/// AddressSanitizer would refuse to run behind a preload. `ASAN_OPTIONS` says so too, until a user sets it.
#[cfg(guard)]
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// The backlog that UCX gives to `listen`. The kernel lowers it to `net.core.somaxconn`.
///
/// UCX's own function reads that setting, which older kernels, such as Debian 12's 6.1, hide from an ordinary user's
/// sandbox. Every rank would then add a warning to the job's standard output.
#[cfg(guard)]
#[unsafe(no_mangle)]
extern "C" fn ucs_socket_max_conn() -> c_int {
    c_int::MAX
}

/// On `MPI_Comm_spawn`, the daemons of Open MPI 5.0 make an array of one element and destruct the second, which kills
/// them now and then (`connect_release` in PRRTE 3.0.14). So in them such an array gets an empty spare.
///
/// It is not in the guard, which cannot tell PMIx's function from this one.
#[cfg(guard)]
#[unsafe(no_mangle)]
extern "C" fn PMIx_Info_create(count: usize) -> Address {
    type Create = unsafe extern "C" fn(usize) -> Address;
    static CREATE: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    static PRRTE: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    // SAFETY: the names are C strings, and this is the function's type in the PMIx standard.
    unsafe {
        if CREATE.load(Acquire).is_null() {
            PRRTE.store(find(null_mut(), c"prte_init".as_ptr()), Release);
            CREATE.store(find(null_mut(), c"PMIx_Info_create".as_ptr()), Release);
        }
        let create = core::mem::transmute::<Address, Option<Create>>(CREATE.load(Acquire)).unwrap_or_else(|| abort());
        create(if count == 1 && !PRRTE.load(Acquire).is_null() { 2 } else { count })
    }
}

/// A function of the program's MPI, which Python, for one, opens outside the order that `RTLD_NEXT` follows.
///
/// # Safety
/// `name` is a C string.
#[cfg(guard)]
unsafe fn find_in_mpi(name: *const c_char) -> Address {
    const RTLD_DI_LINKMAP: c_int = 2;
    /// The beginning of `struct link_map`.
    #[repr(C)]
    struct Loaded(usize, *const c_char, usize, *const Loaded);
    unsafe extern "C" {
        fn dlinfo(library: Address, request: c_int, found: *mut *const Loaded) -> c_int;
    }
    // SAFETY: by the contract, and the loader's list holds C strings and ends in null.
    unsafe {
        let (mut found, mut next, mut own) = (find(null_mut(), name), core::ptr::null(), [core::ptr::null(); 4]);
        dladdr(open_real as *const c_void, &mut own);
        dlinfo(dlopen(core::ptr::null(), RTLD_LAZY), RTLD_DI_LINKMAP, &mut next);
        // The first is the program, through which this shim would be found.
        while let Some(Loaded(_, path, _, after)) = next.as_ref().filter(|_| found.is_null()) {
            let library =
                if **path == 0 || *path == own[0] { null_mut() } else { dlopen(*path, RTLD_LAZY | RTLD_NOLOAD) };
            (found, next) = (if library.is_null() { library } else { dlsym(library, name) }, *after);
        }
        dlerror();
        found
    }
}

/// A rank exits as soon as its daemon has heard of its `MPI_Abort`. If the order to kill the job then reaches a daemon
/// of Open MPI 5.0 after the end of the rank's output, but before its exit status, the daemon never reports that rank,
/// and mpirun hangs (`proc_errors` in PRRTE 3.0.14 ignores a rank in the state "called abort"). So the rank waits to
/// be killed like the others.
#[cfg(guard)]
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Abort(status: c_int, message: Address, victims: Address, count: usize) -> c_int {
    type Abort = unsafe extern "C" fn(c_int, Address, Address, usize) -> c_int;
    /// A fault-tolerant job goes on, and nobody kills the rank.
    const WAIT_SECONDS: u32 = 5;
    unsafe extern "C" {
        fn sleep(seconds: u32) -> u32;
    }
    // SAFETY: the names are C strings, and this is the function's type in the PMIx standard.
    unsafe {
        let hidden = find_in_mpi(c"PMIx_Abort".as_ptr());
        let hidden = core::mem::transmute::<Address, Option<Abort>>(hidden).unwrap_or_else(|| abort());
        let result = hidden(status, message, victims, count);

        let is_under_prrte = !early_getenv(c"PRTE_LAUNCHED".as_ptr()).is_null();
        // With the status 0 the job counts as a success only if the rank exits by itself.
        let fails_the_whole_job = result == 0 && victims.is_null() && status != 0;
        if is_under_prrte && fails_the_whole_job {
            sleep(WAIT_SECONDS);
        }
        result
    }
}

/// Fortran and profilers call the second name.
#[cfg(guard)]
macro_rules! check_open {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(ranks: usize, path: usize, mode: usize, info: usize, file: usize) -> usize {
            // SAFETY: each target is a function of its name, and gets the registers that it expects.
            unsafe {
                let open = find_in_mpi(concat!(stringify!($name), "\0").as_ptr().cast());
                let function = |address| core::mem::transmute::<Address, Option<Function>>(address);
                function(secmpi_check_open::TARGET.load(Acquire)).map(|check| check(open as usize, ranks, path, mode, 0, 0));
                function(open).unwrap_or_else(|| abort())(ranks, path, mode, info, file, 0)
            }
        }
    )*};
}
#[cfg(guard)]
check_open! { MPI_File_open PMPI_File_open }

#[cfg(not(guard))]
pass_on! { ucs_get_system_id uct_cm_open uct_component_query uct_query_components }

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = load;
