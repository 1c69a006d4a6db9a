//! The nodes' and the owner's state machines together, over a network that delays, loses and refuses connections.
//!
//! There is no process, socket or clock here, so a seed fixes all that happens. `SECMPI_TEST_SIMULATIONS` sets how many
//! seeds run, and `SECMPI_TEST_FIRST_SEED` the first.

mod command;
mod host;
mod network;
mod scenario;
mod world;

use std::collections::BTreeMap;
use std::panic::catch_unwind;

use scenario::Scenario;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

#[test]
fn no_fault_gives_a_false_success_or_loses_a_result() {
    let first = setting("SECMPI_TEST_FIRST_SEED", 0);
    let count = setting("SECMPI_TEST_SIMULATIONS", 10_000);
    let mut reached = BTreeMap::<&str, u64>::new();
    for seed in first..first + count {
        let scenario = Scenario::draw(seed);
        let Ok(milestones) = catch_unwind(|| world::run(&scenario)) else { panic!("seed {seed}: {scenario:#?}") };
        for milestone in milestones {
            *reached.entry(milestone).or_default() += 1;
        }
    }
    println!("{reached:#?}");
    // A simulation that never came to these would prove nothing about them.
    if count >= 10_000 {
        for milestone in world::MILESTONES {
            assert!(reached.contains_key(milestone), "no seed reached: {milestone}");
        }
    }
}
