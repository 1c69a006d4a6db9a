//! libsecmpi_guard.so: preloaded into every process of a job, it keeps Open MPI off the network.
//!
//! * In every process, Open MPI reads the agent's settings whatever flags and files say (`environment`,
//!   `overrides`), and the settings and preloads survive `exec` (`exec`).
//! * In mpirun and its daemons, TCP becomes Unix sockets in the job's private directory (`sockets`), and the node has
//!   the name and the one interface that the agent gave it (`identity`).
//!
//! A process that loses this library cannot reach its daemon, so it cannot join the job, and it finds a launcher
//! named in its environment that does not exist. Outside a job every function is the C library's.

mod environment;
mod exec;
mod identity;
mod node;
mod overrides;
mod sockets;

/// The next definition of a function that this library replaces.
macro_rules! next {
    ($name:ident: fn($($argument:ty),*) -> $result:ty) => {{
        use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
        static ADDRESS: AtomicPtr<libc::c_void> = AtomicPtr::new(std::ptr::null_mut());
        if ADDRESS.load(Relaxed).is_null() {
            ADDRESS.store(libc::dlsym(libc::RTLD_NEXT, concat!(stringify!($name), "\0").as_ptr().cast()), Relaxed);
        }
        std::mem::transmute::<*mut libc::c_void, unsafe extern "C" fn($($argument),*) -> $result>(ADDRESS.load(Relaxed))
    }};
}
use next;

/// Fails as a system call does.
fn fail(error: libc::c_int) -> libc::c_int {
    // SAFETY: the C library returns this thread's errno, which is always writable.
    unsafe { *libc::__errno_location() = error };
    -1
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = node::load;
