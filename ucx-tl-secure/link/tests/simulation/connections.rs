//! Dialling, strangers, closing, and the rules for single operations.

use crate::node::{Op, SimulatedRank, WRITABLE, node, pattern};
use crate::run;
use crate::world::{BLACK_HOLE, Harm, Port, REFUSING, SharedWorld, world};
use secmpi_link::wire::Suite;
use secmpi_link::wire::handshake::Interface;
use secmpi_link::{Cause, Network, Refusal, Settings, Span};
use std::io::Write;
use std::time::Duration;

const STEP: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const PING: Op = Op::Message { len: 8, packed: false };

fn pair() -> (SharedWorld, SimulatedRank, SimulatedRank) {
    let world = world(1);
    world.borrow_mut().capacity = 10_000;
    let [a, b] = [0, 1].map(|number| node(&world, number, Suite::default(), Settings::default()));
    (world, a, b)
}

fn connected_pair() -> (SharedWorld, SimulatedRank, SimulatedRank) {
    let (world, a, b) = pair();
    a.submit(a.peer(&b), PING);
    assert!(run(&world, &[&a, &b], STEP, SECOND, || b.heard.borrow().len() == 1));
    (world, a, b)
}

fn only_failure(world: &SharedWorld, nodes: &[&SimulatedRank], limit: Duration) -> (Cause, String) {
    assert!(run(world, nodes, STEP, limit, || !nodes[0].failures.borrow().is_empty()));
    let [failure] = &nodes[0].failures.take()[..] else { panic!("more than one failure") };
    (failure.cause.clone(), failure.to_string())
}

#[test]
fn nothing_is_reported_sent_before_the_connection_is_up() {
    let (world, a, b) = pair();
    assert_eq!(a.link.message(a.peer(&b), 0, b"", b"early"), Err(Refusal::Busy));
    run(&world, &[&a], STEP, SECOND, || false);
    assert_eq!(a.link.message(a.peer(&b), 0, b"", b"early"), Err(Refusal::Busy));
}

#[test]
fn addresses_that_refuse_lead_nowhere_or_to_a_silent_port_are_passed_over() {
    let (world, a, b) = pair();
    a.submit(a.link.peer(b.interface, vec![REFUSING, BLACK_HOLE, 3, 0, 1]), PING);
    assert!(run(&world, &[&a, &b], STEP, 10 * SECOND, || b.heard.borrow().len() == 1));
}

#[test]
fn an_unreachable_peer_fails_with_its_addresses_named() {
    for (address, limit, text) in
        [(REFUSING, SECOND, "at 100, connection refused"), (BLACK_HOLE, 30 * SECOND, "at 101, timed out")]
    {
        let (world, a, b) = pair();
        a.submit(a.link.peer(b.interface, vec![address]), PING);
        let (_, message) = only_failure(&world, &[&a], limit);
        assert!(message.starts_with("rank 0 on n0 cannot reach rank 1 on n1") && message.contains(text), "{message}");
        assert_eq!(a.outcome(0), Some(false));
    }
}

#[test]
fn a_call_that_is_steered_to_another_rank_delivers_nothing_and_troubles_only_the_caller() {
    let (world, a, b) = pair();
    let meant = Interface { id: a.interface.id, ..b.interface };
    a.submit(a.link.peer(meant, vec![1]), PING);
    let (_, message) = only_failure(&world, &[&a, &b], 2 * SECOND);
    assert!(
        message.starts_with("authentication failed between rank 0 on n0 and rank 1 on n1")
            && message.contains("steered"),
        "{message}"
    );
    assert!(b.heard.borrow().is_empty() && b.failures.borrow().is_empty());
}

#[test]
fn either_side_may_compute_for_an_hour_at_any_point_of_the_handshake() {
    for (polls, sleeper) in (0..12).flat_map(|polls| [(polls, 0), (polls, 1)]) {
        let (world, a, b) = pair();
        a.submit(a.peer(&b), PING);
        run(&world, &[&a, &b], STEP, STEP * polls, || false);
        run(&world, &[[&b, &a][sleeper]], 500 * STEP, 3600 * SECOND, || false);
        assert!(run(&world, &[&a, &b], STEP, 2 * SECOND, || b.heard.borrow().len() == 1), "{polls} {sleeper}");
    }
}

#[test]
fn a_caller_that_first_waits_long_and_then_computes_is_not_an_impostor() {
    let (world, a, b) = pair();
    a.submit(a.peer(&b), PING);
    run(&world, &[&a], 50 * STEP, 60 * SECOND, || false);
    run(&world, &[&b], 100 * STEP, 3700 * SECOND, || false);
    assert!(run(&world, &[&a, &b], STEP, 2 * SECOND, || b.heard.borrow().len() == 1));
}

#[test]
fn a_caller_that_polls_once_a_minute_gets_through() {
    let (world, a, b) = pair();
    a.submit(a.peer(&b), PING);
    for _ in 0..12 {
        a.poll();
        run(&world, &[&b], 100 * STEP, 60 * SECOND, || false);
    }
    assert_eq!(b.heard.borrow().len(), 1);
}

#[test]
fn dead_addresses_do_not_fail_a_peer_that_is_busy_at_another() {
    let (world, a, b) = pair();
    a.submit(a.link.peer(b.interface, [vec![1], vec![BLACK_HOLE; 8]].concat()), PING);
    run(&world, &[&a], 50 * STEP, 200 * SECOND, || false);
    assert!(run(&world, &[&a, &b], 10 * STEP, 70 * SECOND, || b.heard.borrow().len() == 1));
}

#[test]
fn a_handshake_that_is_always_cut_short_fails_soon_and_is_not_called_an_attack() {
    let (world, a, b) = pair();
    a.submit(a.peer(&b), PING);
    assert!(run(&world, &[&a, &b], STEP, 3 * SECOND, || {
        // In the caller's second flight, counted from when its call has arrived.
        if !world.borrow().backlogs[1].is_empty() {
            let at = world.borrow().written + 3000;
            world.borrow_mut().harm = Some((at, Harm::Reset));
        }
        !a.failures.borrow().is_empty() || !b.heard.borrow().is_empty()
    }));
    assert!(a.failures.borrow()[0].to_string().starts_with("rank 0 on n0 cannot reach rank 1 on n1"));
}

#[test]
fn a_put_completes_only_when_its_data_is_there() {
    let (world, a, b) = connected_pair();
    let put = a.submit(a.peer(&b), Op::Put { from: Span { address: 0, len: 500 }, to: WRITABLE });
    assert!(!run(&world, &[&a], STEP, SECOND, || a.outcome(put).is_some()));
    assert!(run(&world, &[&a, &b], STEP, SECOND, || a.outcome(put).is_some()));
    assert_eq!(b.read(WRITABLE), pattern(0, 500));
}

#[test]
fn a_peer_that_sheds_its_backlog_is_dialled_for_as_long_as_it_takes() {
    let (world, a, b) = pair();
    a.submit(a.peer(&b), PING);
    run(&world, &[&a], 50 * STEP, 120 * SECOND, || {
        let shed = std::mem::take(&mut world.borrow_mut().backlogs[1]);
        shed.len() > 1
    });
    assert!(run(&world, &[&a, &b], STEP, 2 * SECOND, || b.heard.borrow().len() == 1));
}

#[test]
fn a_flood_of_strangers_is_bounded_in_number_and_time_and_keeps_no_peer_out() {
    let (world, a, b) = pair();
    let mut flood: Vec<_> = (0..1000).map(|_| Port::new(&world, 3).dial(&1).unwrap()).collect();
    for (stranger, bytes) in
        flood.iter_mut().zip([&b"GET / HTTP/1.1\r\n"[..], b"sectcp/1 and half", b"s"].iter().cycle())
    {
        stranger.write_all(bytes).unwrap();
    }
    a.submit(a.peer(&b), PING);
    let held = || flood.iter().filter(|stranger| !stranger.is_hung_up()).count();
    assert!(run(&world, &[&a, &b], STEP, 3 * SECOND, || {
        assert!(held() <= 128 + world.borrow().backlogs[1].len());
        b.heard.borrow().len() == 1
    }));
    assert!(run(&world, &[&b], 50 * STEP, 11 * SECOND, || held() == 0));
    assert!(b.failures.borrow().is_empty());
}

#[test]
fn a_clean_close_delivers_all_and_a_dropped_stream_is_a_truncation() {
    let (world, a, b) = connected_pair();
    a.submit(a.peer(&b), Op::Message { len: 200_000, packed: false });
    a.link.close(|_| {
        b.poll();
        true
    });
    assert_eq!(only_failure(&world, &[&b], SECOND).0, Cause::Closed);
    assert_eq!(b.heard.borrow().len(), 2);

    let (world, a, b) = connected_pair();
    let get = b.submit(b.peer(&a), Op::Get { into: Span { address: WRITABLE, len: 9 }, from: 0 });
    drop(a);
    let (cause, message) = only_failure(&world, &[&b], SECOND);
    assert_eq!((cause, b.outcome(get)), (Cause::Truncated, Some(false)));
    assert!(message.starts_with("rank 1 on n1 lost its link to rank 0 on n0"), "{message}");
}

#[test]
fn a_machine_that_acknowledges_nothing_fails_after_the_timeout_and_not_before() {
    let (world, a, _b) = connected_pair();
    let now = world.borrow().now;
    world.borrow_mut().silent_since = Some(now);
    assert!(!run(&world, &[&a], 10 * STEP, 19 * SECOND, || !a.failures.borrow().is_empty()));
    assert_eq!(only_failure(&world, &[&a], 5 * SECOND).0, Cause::Silent);
}

#[test]
fn an_outage_is_named_and_waited_out() {
    let (world, a, b) = connected_pair();
    let now = world.borrow().now;
    world.borrow_mut().silent_since = Some(now);
    run(&world, &[&a], 10 * STEP, 15 * SECOND, || false);
    assert_eq!(a.silences.take(), [(b.interface.id, true)]);
    world.borrow_mut().silent_since = None;
    a.submit(a.peer(&b), PING);
    run(&world, &[&a, &b], 10 * STEP, 30 * SECOND, || false);
    assert_eq!((a.silences.take(), b.heard.borrow().len()), (vec![(b.interface.id, false)], 2));
    assert!(a.failures.borrow().is_empty() && b.failures.borrow().is_empty());
}

#[test]
fn a_peer_that_no_call_reaches_is_named_as_silent() {
    let (world, a, b) = pair();
    a.submit(a.link.peer(b.interface, vec![BLACK_HOLE]), PING);
    run(&world, &[&a], 10 * STEP, 15 * SECOND, || false);
    assert_eq!((a.silences.take(), a.failures.take()), (vec![(b.interface.id, true)], vec![]));
}

#[test]
fn a_timeout_that_only_a_write_sees_is_not_called_an_attack() {
    let (world, a, b) = connected_pair();
    world.borrow_mut().write_error = Some(std::io::ErrorKind::TimedOut);
    a.submit(a.peer(&b), PING);
    assert_eq!(only_failure(&world, &[&a], SECOND).0, Cause::Silent);
}

#[test]
fn altered_put_data_never_reaches_the_window_and_altered_get_data_is_wiped() {
    for (op, expected) in [
        (Op::Put { from: Span { address: 0, len: 500 }, to: WRITABLE }, [vec![], vec![]]),
        (Op::Get { into: Span { address: WRITABLE, len: 500 }, from: 0 }, [vec![0; 500], vec![]]),
    ] {
        let (world, a, b) = connected_pair();
        let at = world.borrow().written + 400;
        world.borrow_mut().harm = Some((at, Harm::Flip));
        a.submit(a.peer(&b), op);
        only_failure(&world, &[&a, &b], SECOND);
        assert_eq!([a.read(WRITABLE), b.read(WRITABLE)], expected);
    }
}

#[test]
fn an_address_that_the_memory_refuses_ends_the_connection() {
    for op in [
        Op::Put { from: Span { address: 0, len: 9 }, to: 8 },
        Op::Get { into: Span { address: WRITABLE, len: 9 }, from: WRITABLE },
    ] {
        let (world, a, b) = connected_pair();
        a.submit(a.peer(&b), op);
        assert!(only_failure(&world, &[&b, &a], SECOND).1.contains("breaks the protocol"));
    }
}

#[test]
fn a_fence_holds_later_operations_until_a_get_is_complete() {
    let (world, a, b) = connected_pair();
    let ops = [Op::Get { into: Span { address: WRITABLE, len: 300_000 }, from: 0 }, Op::Fence, PING];
    let [get, _, ping] = ops.map(|op| a.submit(a.peer(&b), op));
    assert!(run(&world, &[&a, &b], STEP, 9 * SECOND, || a.outcome(ping).is_some()));
    assert_eq!(a.outcome(get), Some(true));
}

#[test]
fn only_a_put_to_memory_that_a_get_reads_waits_for_it() {
    let (_world, a, b) = connected_pair();
    a.submit(a.peer(&b), Op::Get { into: Span { address: WRITABLE, len: 100 }, from: 1000 });
    assert_eq!(a.link.packed_put(a.peer(&b), 1100, 8, |_| 8), Ok(8));
    assert_eq!(a.link.packed_put(a.peer(&b), 1099, 8, |_| 8), Err(Refusal::Busy));
}

#[test]
fn a_cancelled_get_leaves_its_memory_alone_and_later_ones_work() {
    let (world, a, b) = connected_pair();
    let gets = [1, 2].map(|slot| Op::Get { into: Span { address: slot * WRITABLE, len: 5000 }, from: slot });
    let [first, second] = gets.map(|op| a.submit(a.peer(&b), op));
    assert_eq!(a.link.cancel(a.peer(&b), |&ticket| ticket == first), [first]);
    assert!(run(&world, &[&a, &b], STEP, SECOND, || a.outcome(second).is_some()));
    assert_eq!((a.outcome(first), a.read(WRITABLE), a.read(2 * WRITABLE)), (None, vec![], pattern(2, 5000).to_vec()));
}

#[test]
fn more_gets_than_may_be_unanswered_wait_their_turn() {
    let (world, a, b) = connected_pair();
    for slot in 1..1000 {
        a.submit(a.peer(&b), Op::Get { into: Span { address: slot * WRITABLE, len: 2000 }, from: 0 });
    }
    assert!(run(&world, &[&a, &b], STEP, 60 * SECOND, || a.is_done()));
    assert!(a.failures.borrow().is_empty());
}
