//! What the primary and the hypervisor cost a rank that only computes: detours, streaming and random access.

use crate::figure::{Figure, Outcome};
use std::hint::black_box;
use std::time::{Duration, Instant};

/// A gap between two looks at the clock is a detour from this length on.
const DETOUR: Duration = Duration::from_micros(5);
/// Of each of three arrays of 16 MiB.
const ELEMENTS: usize = 2 << 20;
/// Two loads and a store for each element.
const TRIAD_BYTES: f64 = 24.0;
/// The words of a table of 32 MiB.
const TABLE: usize = 4 << 20;
const UPDATES: usize = 1 << 18;

pub(crate) fn measure(time: Duration) -> Outcome<Vec<Figure>> {
    let (count, lost, longest) = detours(clock(), time, DETOUR);
    let figure = |group, measure: &str, unit, value| Figure { group, measure: measure.into(), unit, value };
    Ok(vec![
        figure("noise", "detours", "a second", count as f64 / time.as_secs_f64()),
        figure("noise", "time in detours", "%", 100.0 * lost.div_duration_f64(time)),
        figure("noise", "longest detour", "us", longest.as_secs_f64() * 1e6),
        figure("kernels", "triad", "MB/s", triad(time)? * TRIAD_BYTES / 1e6),
        figure("kernels", "random access", "million/s", random_access(time)? / 1e6),
    ])
}

/// Reads the counter itself, which is quicker than any clock.
#[cfg(target_arch = "aarch64")]
pub(crate) fn clock() -> impl FnMut() -> Duration {
    let hertz: u64;
    // SAFETY: secmpi's drivers let programs read both registers, which has no effect.
    unsafe { std::arch::asm!("mrs {}, cntfrq_el0", out(reg) hertz) };
    let nanoseconds_per_tick = 1e9 / hertz as f64;
    move || {
        let ticks: u64;
        // SAFETY: as above.
        unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks) };
        Duration::from_nanos((ticks as f64 * nanoseconds_per_tick) as u64)
    }
}

#[cfg(not(target_arch = "aarch64"))]
pub(crate) fn clock() -> impl FnMut() -> Duration {
    let start = Instant::now();
    move || start.elapsed()
}

/// The number of gaps of at least `shortest` in `time`, their sum, and the longest.
pub(crate) fn detours(
    mut now: impl FnMut() -> Duration,
    time: Duration,
    shortest: Duration,
) -> (u64, Duration, Duration) {
    let (mut count, mut lost, mut longest) = (0, Duration::ZERO, Duration::ZERO);
    let mut last = now();
    let end = last + time;
    while last < end {
        let next = now();
        let gap = next - std::mem::replace(&mut last, next);
        if gap >= shortest {
            (count, lost, longest) = (count + 1, lost + gap, longest.max(gap));
        }
    }
    (count, lost, longest)
}

/// Runs `pass` once untimed, and then for `time`. Gives all the passes, and the timed ones a second.
fn repeat(time: Duration, mut pass: impl FnMut()) -> (usize, f64) {
    pass();
    let (start, mut timed) = (Instant::now(), 0);
    while timed == 0 || start.elapsed() < time {
        pass();
        timed += 1;
    }
    (timed + 1, timed as f64 / start.elapsed().as_secs_f64())
}

/// Elements a second of `a = b + 3c`.
pub(crate) fn triad(time: Duration) -> Outcome<f64> {
    let (b, c): (Vec<_>, Vec<_>) = (0..ELEMENTS).map(|index| (index as f64, (index % 7) as f64)).unzip();
    let mut a = vec![0.0; ELEMENTS];
    let (_, rate) = repeat(time, || {
        a.iter_mut().zip(black_box(&b)).zip(black_box(&c)).for_each(|((a, b), c)| *a = b + 3.0 * c);
        black_box(&mut a);
    });
    let correct = a.iter().enumerate().all(|(index, &value)| value == (index + 3 * (index % 7)) as f64);
    correct.then_some(rate * ELEMENTS as f64).ok_or("the triad gave wrong sums".into())
}

/// Updates a second. Each is an exclusive or, so making the same ones again must clear the table.
pub(crate) fn random_access(time: Duration) -> Outcome<f64> {
    let mut table = vec![0u64; TABLE];
    let mut update = |state: &mut u64| {
        for _ in 0..UPDATES {
            *state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            table[(*state >> 40) as usize % TABLE] ^= *state;
        }
        black_box(&mut table);
    };
    let (mut first, mut again) = (1, 1);
    let (passes, rate) = repeat(time, || update(&mut first));
    (0..passes).for_each(|_| update(&mut again));
    table.iter().all(|&word| word == 0).then_some(rate * UPDATES as f64).ok_or("the table is wrong".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_long_gaps_are_detours() {
        let mut times = [100, 101, 102, 132, 133, 137, 147, 200, 900].map(Duration::from_micros).into_iter();
        let found = detours(|| times.next().unwrap(), Duration::from_micros(100), DETOUR);
        assert_eq!(found, (3, Duration::from_micros(93), Duration::from_micros(53)));
    }

    #[test]
    fn both_kernels_verify() {
        assert!(triad(Duration::ZERO).unwrap() > 0.0 && random_access(Duration::ZERO).unwrap() > 0.0);
    }
}
