//! However two interfaces come to want each other, they make one handshake.

use crate::node::{Op, SimulatedRank, node};
use crate::world::{BLACK_HOLE, Port, REFUSING, SharedWorld, world};
use crate::{run, seeds};
use secmpi_link::call::Call;
use secmpi_link::wire::Suite;
use secmpi_link::{Network, Settings};
use std::io::Write;
use std::time::Duration;

const STEP: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const PING: Op = Op::Message { len: 8, packed: false };
/// A node that takes connections and never polls.
const SILENT_PORT: usize = 3;

/// The one with the lower ID comes first.
fn pair(seed: u64) -> (SharedWorld, [SimulatedRank; 2]) {
    let world = world(seed);
    world.borrow_mut().capacity = 10_000;
    let mut ranks = [0, 1].map(|number| node(&world, number, Suite::default(), Settings::default()));
    ranks.sort_by_key(|rank| rank.interface.id);
    (world, ranks)
}

fn have_heard(ranks: &[SimulatedRank; 2]) -> bool {
    ranks.iter().all(|rank| rank.heard.borrow().len() == 1)
}

#[track_caller]
fn assert_one_handshake(world: &SharedWorld, ranks: &[SimulatedRank; 2], case: &str) {
    let both = ranks.each_ref();
    assert!(run(world, &both, STEP, SECOND, || have_heard(ranks)), "no connection: {case}");
    // A stream that is left over must not start one later.
    run(world, &both, 100 * STEP, 5 * SECOND, || false);
    assert_eq!(both.map(|rank| rank.link.stats().handshakes), [1, 1], "{case}");
    assert!(both.iter().all(|rank| rank.failures.borrow().is_empty()), "{case}");
}

#[test]
fn both_dial_in_every_order_of_their_first_polls() {
    const POLLS: u32 = 7;
    for order in 0..1 << POLLS {
        let (world, ranks) = pair(order);
        ranks[0].submit(ranks[0].peer(&ranks[1]), PING);
        ranks[1].submit(ranks[1].peer(&ranks[0]), PING);
        for poll in 0..POLLS {
            world.borrow_mut().now += STEP;
            ranks[(order >> poll & 1) as usize].poll();
        }
        assert_one_handshake(&world, &ranks, &format!("order {order:b}"));
    }
}

/// Each call is on its way while the other is made, as on a real network.
fn cross_calls(world: &SharedWorld, ranks: &[SimulatedRank; 2]) {
    ranks[0].submit(ranks[0].peer(&ranks[1]), PING);
    ranks[1].submit(ranks[1].peer(&ranks[0]), PING);
    let second = usize::from(ranks[1].number);
    ranks[0].poll();
    let on_its_way = std::mem::take(&mut world.borrow_mut().backlogs[second]);
    ranks[1].poll();
    world.borrow_mut().backlogs[second] = on_its_way;
    assert_eq!(world.borrow().backlogs.iter().map(|calls| calls.len()).sum::<usize>(), 2);
}

#[test]
fn the_calls_cross_and_either_side_computes_at_any_point() {
    for seed in seeds(6) {
        for (polls, busy) in (0..10).flat_map(|polls| [(polls, 0), (polls, 1)]) {
            let (world, ranks) = pair(seed);
            cross_calls(&world, &ranks);
            run(&world, &ranks.each_ref(), STEP, STEP * polls, || false);
            run(&world, &[&ranks[1 - busy]], 100 * STEP, 50 * SECOND, || false);
            assert_one_handshake(&world, &ranks, &format!("rank {busy} computes after {polls} polls"));
        }
    }
}

#[test]
fn one_side_is_away_for_an_hour_before_it_answers() {
    for (away, has_called) in [(0, false), (0, true), (1, false), (1, true)] {
        let (world, ranks) = pair(1);
        let present = &ranks[1 - away];
        ranks[away].submit(ranks[away].peer(present), PING);
        if has_called {
            ranks[away].poll();
        }
        present.submit(present.peer(&ranks[away]), PING);
        run(&world, &[present], 100 * STEP, 3700 * SECOND, || false);
        run(&world, &ranks.each_ref(), STEP, 2 * SECOND, || have_heard(&ranks));
        assert_one_handshake(&world, &ranks, &format!("rank {away} is away; it has called: {has_called}"));
    }
}

#[test]
fn only_one_side_can_dial() {
    for seed in seeds(4) {
        for (dead_end, blocked) in [REFUSING, BLACK_HOLE, SILENT_PORT].into_iter().flat_map(|end| [(end, 0), (end, 1)])
        {
            let (world, ranks) = pair(seed);
            let free = &ranks[1 - blocked];
            ranks[blocked].submit(ranks[blocked].link.peer(free.interface, vec![dead_end]), PING);
            ranks[blocked].poll();
            free.submit(free.peer(&ranks[blocked]), PING);
            assert_one_handshake(&world, &ranks, &format!("rank {blocked} dials {dead_end}"));
        }
    }
}

#[test]
fn a_call_in_the_peers_name_only_delays_the_connection() {
    for caller in [0, 1] {
        let (world, ranks) = pair(1);
        let (caller, peer) = (&ranks[caller], &ranks[1 - caller]);
        let mut stranger = Port::new(&world, 3).dial(&caller.number.into()).unwrap();
        stranger.write_all(&Call { from: peer.interface.id, to: caller.interface.id }.encode()).unwrap();
        caller.submit(caller.peer(peer), PING);
        assert!(run(&world, &[caller, peer], 10 * STEP, 70 * SECOND, || peer.heard.borrow().len() == 1));
        assert_eq!(caller.link.stats().handshakes, 1);
    }
}

#[test]
fn many_callers_that_compute_do_not_hold_up_one_that_polls() {
    let (world, [answerer, caller]) = pair(1);
    let busy = Vec::from_iter((0..100).map(|_| node(&world, 2, Suite::default(), Settings::default())));
    for rank in &busy {
        rank.submit(rank.peer(&answerer), PING);
        rank.poll();
    }
    caller.submit(caller.peer(&answerer), PING);
    assert!(run(&world, &[&answerer, &caller], STEP, 3 * SECOND, || answerer.heard.borrow().len() == 1));
    assert_eq!(answerer.link.stats().handshakes, 1);
}

#[test]
fn an_all_to_all_takes_one_handshake_for_each_pair() {
    const RANKS: usize = 24;
    let world = world(1);
    world.borrow_mut().backlogs.resize_with(RANKS, Default::default);
    let ranks =
        Vec::from_iter((0..RANKS).map(|rank| {
            crate::node::rank_at(&world, rank as u8, rank as u8 % 4, Suite::default(), Settings::default())
        }));
    for from in &ranks {
        for to in ranks.iter().filter(|to| to.number != from.number) {
            from.submit(from.peer(to), PING);
        }
    }
    let is_complete = || ranks.iter().all(|rank| rank.heard.borrow().len() == RANKS - 1);
    assert!(run(&world, &Vec::from_iter(&ranks), STEP / 10, 10 * SECOND, is_complete));
    for rank in &ranks {
        assert_eq!(rank.link.stats().handshakes, RANKS as u64 - 1);
    }
}
