//! Standing in for a function of the C library.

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
pub(crate) use next;

/// Fails as a system call does.
pub(crate) fn fail(error: libc::c_int) -> libc::c_int {
    // SAFETY: the C library returns this thread's errno, which is always writable.
    unsafe { *libc::__errno_location() = error };
    -1
}
