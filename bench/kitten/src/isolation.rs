//! What isolation costs, in instructions. The same code runs on Kitten alone and as a rank in a VM.
//!
//! The board's clock must count instructions, one to a nanosecond. So every figure includes the instructions of whatever
//! has interrupted the program: Kitten, the agent, Hafnium and the primary.

use std::hint::black_box;
use std::time::{Duration, Instant};

use crate::figure::{Figure, Outcome};
use crate::kernels;

const INSTRUCTIONS_PER_SECOND: f64 = 1e9;
/// Far more instructions than one turn of the loop that reads the counter, and fewer than any interrupt takes.
const INTERRUPTION: Duration = Duration::from_nanos(150);
/// It holds a whole number of ticks, both of Kitten's 100 a second and of Linux's 250.
const WINDOW: Duration = Duration::from_millis(20);
const WINDOWS: usize = 9;
const SYSTEM_CALLS: u32 = 2000;
const PAGE: usize = 4096;
const NEW_PAGES: usize = 2048;

pub(crate) fn measure(time: Duration) -> Outcome<Vec<Figure>> {
    // This comes first, while the allocator has no used pages to give out again.
    let new_page = new_page();
    let system_call = system_call();
    let triad = 1000.0 * INSTRUCTIONS_PER_SECOND / kernels::triad(time)?;
    let updates = 1000.0 * INSTRUCTIONS_PER_SECOND / kernels::random_access(time)?;
    let (count, lost) = interruptions();
    if count == 0 {
        return Err("the program saw no tick, so the board's clock does not count instructions".into());
    }

    let figure = |measure: &str, unit, value| Figure { group: "isolation", measure: measure.into(), unit, value };
    Ok(vec![
        figure("triad of 1000 elements", "instructions", triad),
        figure("1000 random updates", "instructions", updates),
        figure("system call", "instructions", system_call),
        figure("new page", "instructions", new_page),
        figure("interruptions", "a second", count as f64 / WINDOW.as_secs_f64()),
        figure("mean interruption", "instructions", instructions(lost) / count as f64),
        figure("share of interruptions", "%", 100.0 * lost.div_duration_f64(WINDOW)),
    ])
}

fn instructions(time: Duration) -> f64 {
    time.as_secs_f64() * INSTRUCTIONS_PER_SECOND
}

/// The number of interruptions in a window, and their sum.
///
/// The owner's heartbeats come by the host's clock, so a slow host puts more of them in a window. Taking the median
/// window leaves them out.
fn interruptions() -> (u64, Duration) {
    let mut windows = [(); WINDOWS].map(|()| kernels::detours(kernels::clock(), WINDOW, INTERRUPTION));
    windows.sort_by_key(|&(_, lost, _)| lost);
    let (count, lost, _) = windows[WINDOWS / 2];
    (count, lost)
}

/// The cost of `getpid`, which does no work of its own.
fn system_call() -> f64 {
    let start = Instant::now();
    for _ in 0..SYSTEM_CALLS {
        black_box(std::process::id());
    }
    instructions(start.elapsed()) / f64::from(SYSTEM_CALLS)
}

/// The cost of allocating a page of zeros and writing to it for the first time.
fn new_page() -> f64 {
    let start = Instant::now();
    let mut memory = black_box(vec![0u8; NEW_PAGES * PAGE]);
    for page in memory.chunks_mut(PAGE) {
        page[0] = 1;
    }
    black_box(&memory);
    instructions(start.elapsed()) / NEW_PAGES as f64
}
