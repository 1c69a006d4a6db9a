//! Random operations between three nodes, each to itself too.

use crate::node::{Op, SimulatedRank, WRITABLE, node, pattern};
use crate::world::{Harm, SharedWorld, world};
use crate::{run, seeds};
use fastrand::Rng;
use secmpi_link::wire::Suite;
use secmpi_link::wire::record::RecordError;
use secmpi_link::{Cause, Settings, Span};
use std::time::Duration;

const STEP: Duration = Duration::from_micros(200);
const LIMIT: Duration = Duration::from_secs(60);

fn random_op(random: &mut Rng, slot: u64) -> Op {
    let len = [random.usize(..50), random.usize(..3000), random.usize(..100_000)][random.usize(..8).saturating_sub(5)];
    let (address, target) = (random.u64(..WRITABLE / 2), WRITABLE * (1 + slot));
    match random.u8(..10) {
        0..5 => Op::Message { len, packed: random.bool() },
        5..7 => Op::Put { from: Span { address, len }, to: target },
        7..9 => Op::Get { into: Span { address: target, len }, from: address },
        _ => [Op::Flush, Op::Fence][random.usize(..2)],
    }
}

fn random_nodes(world: &SharedWorld, random: &mut Rng) -> [SimulatedRank; 3] {
    let suite = Suite::ALL[random.usize(..Suite::ALL.len())];
    [0, 1, 2].map(|number| {
        let (record_size, ratchet_bytes) = ([700, 30_000, 1 << 18][random.usize(..3)], random.u64(1..50_000));
        node(
            world,
            number,
            suite,
            Settings {
                record_size,
                ratchet_bytes,
                burst: random.u32(1..6),
                sealing_threads: number.into(),
                ..Settings::default()
            },
        )
    })
}

/// Runs 150 operations, and then a flush of every connection. Each must end, and the nodes check that it does so once.
fn exchange(world: &SharedWorld, nodes: &[SimulatedRank; 3], random: &mut Rng) {
    let all: Vec<&SimulatedRank> = nodes.iter().collect();
    for slot in 0..150 {
        let (from, to) = (&nodes[random.usize(..3)], &nodes[random.usize(..3)]);
        let (peer, op) = (from.peer(to), random_op(random, slot));
        match random.u8(..8) {
            0 => from.from_callbacks.borrow_mut().push((peer, op)),
            1 => drop(run(world, &all, STEP, STEP * random.u32(..60), || false)),
            _ => drop(from.submit(peer, op)),
        }
    }
    for from in nodes {
        from.from_callbacks.borrow_mut().clear();
        for to in nodes {
            // A flush asks the peer only after a put, and its answer shows that earlier messages are delivered.
            from.submit(from.peer(to), Op::Put { from: Span { address: 0, len: 0 }, to: 0 });
            from.submit(from.peer(to), Op::Flush);
        }
    }
    assert!(run(world, &all, STEP, LIMIT, || nodes.iter().all(SimulatedRank::is_done)), "an operation never ended");
}

/// What arrived is what was sent, in order. If `whole`, nothing is missing.
fn check(nodes: &[SimulatedRank; 3], whole: bool) {
    for (from, to) in nodes.iter().flat_map(|from| nodes.iter().map(move |to| (from, to))) {
        let (peer, mut sent) = (from.peer(to), Vec::new());
        for (number, &(_, op, outcome)) in from.ops.borrow().iter().enumerate().filter(|(_, op)| op.0 == peer) {
            assert!(outcome == Some(true) || !whole, "{op:?} failed");
            match op {
                Op::Message { .. } if outcome == Some(true) => sent.push((from.number, number)),
                Op::Put { from: span, to: address } => {
                    let (arrived, meant) = (to.read(address), pattern(span.address, span.len));
                    assert!(if whole { arrived == meant } else { meant.starts_with(&arrived) }, "{op:?}");
                }
                Op::Get { into, from: address } if outcome == Some(true) => {
                    assert!(from.read(into.address) == pattern(address, into.len), "{op:?}")
                }
                _ => {}
            }
        }
        let heard: Vec<_> = to.heard.borrow().iter().copied().filter(|&(sender, _)| sender == from.number).collect();
        assert!(if whole { heard == sent } else { sent.starts_with(&heard) }, "sent {sent:?}, heard {heard:?}");
    }
}

#[test]
fn every_operation_completes_once_with_the_right_data_and_none_travels_in_clear() {
    for seed in seeds(24) {
        let (world, random) = (world(seed), &mut Rng::with_seed(seed));
        world.borrow_mut().capture = (seed < 3).then(Vec::new);
        let nodes = random_nodes(&world, random);
        exchange(&world, &nodes, random);
        check(&nodes, true);
        assert!(nodes.iter().all(|node| node.failures.borrow().is_empty()));
        assert!(world.borrow().capture.iter().all(|bytes| !bytes.windows(8).any(|seen| seen == pattern(0, 8))));
    }
}

#[test]
fn a_reset_or_a_changed_bit_at_any_point_loses_no_completion_and_delivers_nothing_wrong() {
    let mut causes = Vec::new();
    for seed in seeds(60) {
        let (world, random) = (world(seed), &mut Rng::with_seed(seed));
        // The first 20 KB or so are handshakes.
        let at = random.usize(..[25_000, 300_000][seed as usize / 2 % 2]);
        world.borrow_mut().harm = Some((at, [Harm::Reset, Harm::Flip][seed as usize % 2]));
        let nodes = random_nodes(&world, random);
        exchange(&world, &nodes, random);
        let failures: Vec<_> = nodes.iter().flat_map(|node| node.failures.take()).collect();
        // Harm that no one reports must have hit a handshake, which was then repeated.
        check(&nodes, failures.is_empty());
        causes.extend(failures.into_iter().map(|failure| failure.cause));
    }
    assert!(causes.contains(&Cause::Truncated) && causes.contains(&Cause::Record(RecordError::BadTag)));
}
