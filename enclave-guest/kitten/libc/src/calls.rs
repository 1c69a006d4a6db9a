//! System calls that Kitten lacks, gets wrong, or would let reach the host.

use crate::agent;
use libc::{c_int, c_long, c_void, iovec, off_t, timespec};
use secmpi_kitten::Output;
use std::time::Duration;

const PAGE: usize = 4096;

fn fail(error: c_int) -> c_int {
    // SAFETY: this is the thread's own errno.
    unsafe { *libc::__errno_location() = error };
    -1
}

/// Standard output and error go to the owner.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_write(descriptor: c_int, data: *const u8, length: usize) -> isize {
    let (agent, output) = match (agent(), descriptor) {
        (Some(agent), libc::STDOUT_FILENO) => (agent, Output::Standard),
        (Some(agent), libc::STDERR_FILENO) => (agent, Output::Error),
        // SAFETY: the arguments are the caller's.
        _ => return unsafe { libc::syscall(libc::SYS_write, c_long::from(descriptor), data, length) } as isize,
    };
    if length > 0 {
        // SAFETY: by the contract of `write`.
        agent.print(output, unsafe { std::slice::from_raw_parts(data, length) });
    }
    length as isize
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_writev(descriptor: c_int, parts: *const iovec, count: c_int) -> isize {
    let mut total = 0;
    for index in 0..count.max(0) as usize {
        // SAFETY: by the contract of `writev`.
        let (written, length) = unsafe {
            let part = *parts.add(index);
            (__wrap_write(descriptor, part.iov_base.cast(), part.iov_len), part.iov_len)
        };
        if written != length as isize {
            return if total == 0 { written } else { total + written.max(0) };
        }
        total += written;
    }
    total
}

/// Standard input is empty. Kitten's would wait for ever.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_read(descriptor: c_int, buffer: *mut u8, length: usize) -> isize {
    if descriptor == libc::STDIN_FILENO {
        return 0;
    }
    // SAFETY: the arguments are the caller's.
    unsafe { libc::syscall(libc::SYS_read, c_long::from(descriptor), buffer, length) as isize }
}

/// Every way to sleep ends here. The agent works meanwhile.
#[unsafe(no_mangle)]
extern "C" fn __wrap_clock_nanosleep(clock: libc::clockid_t, flags: c_int, time: &timespec) -> c_int {
    let duration = |time: &timespec| Some(Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec.try_into().ok()?));
    let mut now = timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call fills `now`.
    let known = flags & libc::TIMER_ABSTIME == 0 || unsafe { libc::clock_gettime(clock, &mut now) } == 0;
    let (true, Some(end), Some(now), Some(agent)) = (known, duration(time), duration(&now), agent()) else {
        return libc::EINVAL;
    };
    agent.idle(end.saturating_sub(now));
    0
}

/// Kitten takes only whole pages.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_mmap(
    address: *mut c_void,
    length: usize,
    protection: c_int,
    flags: c_int,
    descriptor: c_int,
    offset: off_t,
) -> *mut c_void {
    let Some(length) = length.checked_next_multiple_of(PAGE) else { return fail(libc::ENOMEM) as isize as _ };
    let [protection, flags, descriptor] = [protection, flags, descriptor].map(c_long::from);
    // SAFETY: the arguments are the caller's.
    unsafe { libc::syscall(libc::SYS_mmap, address, length, protection, flags, descriptor, offset) as _ }
}

/// For `socket`, `socketpair` and `eventfd`. Kitten's pretend to succeed, and its `socket` returns standard output.
#[unsafe(no_mangle)]
extern "C" fn secmpi_unsupported() -> c_int {
    fail(libc::ENOSYS)
}

/// For UCX's unique IDs, which it would make from Linux's boot ID.
#[unsafe(no_mangle)]
extern "C" fn secmpi_random() -> u64 {
    u64::from_ne_bytes(secmpi_wire::random())
}

/// For the parts of hwloc, UCX and MPICH that `secmpi cc` leaves out.
#[unsafe(no_mangle)]
extern "C" fn secmpi_null() -> *mut c_void {
    std::ptr::null_mut()
}
