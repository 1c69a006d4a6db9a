//! One fault at a random point of a job's life. `SECMPI_TEST_SEEDS` sets how many jobs, and `SECMPI_TEST_FIRST_SEED`
//! the first. A seed fixes the fault and its point; the machine's timing does the rest.

mod fault;
mod trial;

use std::panic::catch_unwind;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use self::fault::Case;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

#[test]
fn no_fault_gives_a_false_success_loses_a_file_or_leaves_a_byte() {
    let first = setting("SECMPI_TEST_FIRST_SEED", 0);
    let (next, end, failed) = (AtomicU64::new(first), first + setting("SECMPI_TEST_SEEDS", 20), Mutex::new(Vec::new()));
    let work = || {
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&seed| seed < end) {
            let case = Case::draw(seed);
            match catch_unwind(|| trial::run(&case)) {
                Ok(statuses) => println!("seed {seed}: {case:?}: {statuses}"),
                Err(_) => {
                    println!("seed {seed}: {case:?}: FAILED");
                    failed.lock().unwrap().push(seed);
                }
            }
        }
    };
    // Much of a job's life is waiting.
    let workers = 2 * std::thread::available_parallelism().unwrap().get();
    std::thread::scope(|scope| (0..workers).for_each(|_| drop(scope.spawn(work))));
    assert_eq!(*failed.lock().unwrap(), [0u64; 0], "these seeds failed");
}
