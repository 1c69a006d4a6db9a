//! Links on a simulated network. A failing test prints its seed; `SEEDS=N` tries more of them.

mod connections;
mod crossing;
mod node;
mod protocol;
mod traffic;
mod world;

use node::SimulatedRank;
use std::time::Duration;
use world::SharedWorld;

/// Polls `nodes` in random order, each poll taking `step`, until `done`. Returns whether that came within `limit`.
fn run(
    world: &SharedWorld,
    nodes: &[&SimulatedRank],
    step: Duration,
    limit: Duration,
    mut done: impl FnMut() -> bool,
) -> bool {
    let end = world.borrow().now + limit;
    while !done() {
        if world.borrow().now >= end {
            return false;
        }
        world.borrow_mut().now += step;
        let node = nodes[world.borrow_mut().random.usize(..nodes.len())];
        if !node.is_closed.get() {
            node.poll();
        }
    }
    true
}

fn seeds(usually: u64) -> impl Iterator<Item = u64> {
    (0..std::env::var("SEEDS").map_or(usually, |count| count.parse().unwrap())).inspect(|seed| println!("seed {seed}"))
}
