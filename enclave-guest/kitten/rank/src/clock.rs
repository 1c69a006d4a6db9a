//! The monotonic clock without a system call, since polling reads it all the time.

use std::arch::asm;
use std::sync::OnceLock;

use libc::{CLOCK_MONOTONIC, c_int, clockid_t, timespec};

const SECOND: i128 = 1_000_000_000;

fn counted_nanoseconds() -> i128 {
    let (ticks, hertz): (u64, u64);
    // SAFETY: secmpi's drivers let programs read both registers, which has no effect.
    unsafe { asm!("mrs {}, cntvct_el0", "mrs {}, cntfrq_el0", out(reg) ticks, out(reg) hertz) };
    i128::from(ticks / hertz) * SECOND + i128::from(ticks % hertz * SECOND as u64 / hertz)
}

/// It takes the place of glibc's.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    static OFFSET: OnceLock<i128> = OnceLock::new();
    // SAFETY: the call fills a `timespec`, and the caller gives one.
    let ask = |time: *mut timespec| unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) } as c_int;
    if clock != CLOCK_MONOTONIC {
        return ask(time);
    }
    let offset = OFFSET.get_or_init(|| {
        let mut agents = timespec { tv_sec: 0, tv_nsec: 0 };
        ask(&raw mut agents);
        i128::from(agents.tv_sec) * SECOND + i128::from(agents.tv_nsec) - counted_nanoseconds()
    });
    let now = (counted_nanoseconds() + offset) as i64;
    // SAFETY: as above.
    unsafe { time.write(timespec { tv_sec: now / SECOND as i64, tv_nsec: now % SECOND as i64 }) };
    0
}
