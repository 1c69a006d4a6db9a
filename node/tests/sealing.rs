//! When a node that seals its results may leave without being told to.

use std::time::Duration;

use secmpi_node::{Action, CommandId, Event, Job, Membership};
use secmpi_proto::liveness::{Liveness, Loss};
use secmpi_proto::peer::Notice;
use secmpi_proto::plan::Times;
use secmpi_proto::status::Phase;

const OWNER: CommandId = CommandId(0);
const NOW: Duration = Duration::from_secs(1);
const KEEP: Duration = Duration::from_secs(Times::DEFAULT.keep as u64);

/// One of three nodes, whose job has run and is over.
fn finished(node: usize) -> Job {
    let mut job = Job::new(OWNER);
    let names = ["a", "b", "c"].map(String::from).into();
    job.join(Membership { node, names, times: Times::DEFAULT, is_mpirun: true }).unwrap();
    let failure = Event::Failed("it has ended".into());
    for event in [Event::Prepared, Event::WillSeal, Event::Peer(Notice::Start), failure] {
        job.handle(NOW, event);
        assert!(!job.must_seal());
    }
    job.handle(NOW, Event::AllKilled);
    assert!(job.must_seal());
    job
}

fn owner_is_silent() -> Event {
    Event::CommandLiveness(OWNER, Liveness::Silent)
}

fn lost(node: usize) -> Event {
    Event::PeerLost { node, loss: Loss::Closed("it has erased the job".into()) }
}

/// Checks that the node leaves only after the last of `events`, whichever of them that is.
fn assert_needs_each(node: usize, events: &[Event]) {
    for last in 0..events.len() {
        let mut job = finished(node);
        for event in events[last + 1..].iter().chain(&events[..=last]) {
            assert_eq!(job.phase(), Phase::Over, "it has left before {event:?}");
            job.handle(NOW, event.clone());
        }
        assert_eq!(job.phase(), Phase::Erased);
    }
}

#[test]
fn the_first_node_leaves_when_it_has_sealed_and_no_driver_or_peer_needs_it() {
    assert_needs_each(0, &[Event::Sealed(Ok(())), owner_is_silent(), Event::PeerSealed(1), lost(2)]);
}

#[test]
fn another_node_says_that_it_has_sealed_and_leaves_after_the_first() {
    assert_needs_each(1, &[Event::Sealed(Ok(())), owner_is_silent(), lost(0)]);
    let mut job = finished(1);
    job.handle(NOW, Event::Sealed(Ok(())));
    assert_eq!(std::iter::from_fn(|| job.next_action()).last(), Some(Action::Notify(Notice::Sealed)));
}

#[test]
fn a_node_that_cannot_seal_keeps_the_job_as_any_node_does() {
    let mut job = finished(1);
    for event in [Event::Sealed(Err("no room".into())), lost(0), owner_is_silent()] {
        job.handle(NOW, event);
    }
    assert_eq!(job.phase(), Phase::Over);
    assert_eq!(job.deadline(), Some(NOW + KEEP));
}
