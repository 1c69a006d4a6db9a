//! A network that changes a stream between two ranks ends the job, and the program never sees the change.

use std::time::Duration;

use secmpi_tests::{Job, Lab, Outcome, Run, Sandbox};

/// An even port and the next, which is what the relay's fault `other-port` swaps.
const PORTS: &str = "9000-9001";
const PROMPTLY: Duration = Duration::from_secs(30);

fn lab(nodes: usize) -> Lab {
    Lab::new(Sandbox::new().with_program("stream.c"), nodes)
}

/// Puts the relay in the way of every connection that reaches a rank on node1.
fn relay(lab: &Lab, fault: &str) -> Job {
    let chain = "chain in { type nat hook prerouting priority -100; }";
    lab.admin(
        1,
        &format!("nft 'table ip relay {{ {chain}; }}; add rule ip relay in tcp dport {PORTS} redirect to :8000'"),
    );
    let mut relay = lab.command(1, env!("CARGO_BIN_EXE_test-relay")).arg("8000").words(fault).start();
    relay.await_line("listening");
    relay
}

fn stream(lab: &Lab, hosts: &str, length: usize) -> Job {
    let words = format!("-x UCX_SECTCP_PORT_RANGE={PORTS} ./stream {length} stop");
    lab.secmpi("run", hosts).words(&words).start()
}

#[track_caller]
fn assert_names_both_peers(outcome: &Outcome, cause: &str) {
    let explains = |line: &str| line.contains(cause) && line.contains("node0") && line.contains("node1");
    outcome.fails().lacks("CORRUPT").check(outcome.stderr.lines().any(explains), &format!("{cause:?} and both peers"));
}

#[track_caller]
fn assert_detected(fault: &str, length: usize) {
    let cause =
        if fault.starts_with("truncate") { "ended without its closing record" } else { "authentication failed" };
    let lab = lab(2);
    let mut relay = relay(&lab, fault);
    let mut job = stream(&lab, "node0:1,node1:1", length);
    job.await_line("rank 0 started");
    relay.await_line("struck");
    assert_names_both_peers(&job.finish_within(PROMPTLY), cause);
    drop(relay);
    lab.assert_nothing_left();
}

#[test]
fn a_faithful_relay_does_no_harm() {
    let lab = lab(2);
    let mut relay = relay(&lab, "none");
    let mut job = stream(&lab, "node0:1,node1:1", 1000);
    job.await_line("rank 1 streams");
    relay.await_line("struck");
    lab.sandbox.write("stop", "");
    job.finish().succeeds().prints("stream ok: 2 ranks on 2 hosts");
}

#[test]
fn an_altered_small_message() {
    assert_detected("alter", 1000);
}

#[test]
fn an_altered_large_message() {
    assert_detected("alter", 4 << 20);
}

#[test]
fn a_replayed_record() {
    assert_detected("replay", 1000);
}

#[test]
fn reordered_records() {
    assert_detected("reorder", 1000);
}

#[test]
fn a_dropped_record() {
    assert_detected("drop", 1000);
}

#[test]
fn a_stream_that_ends_within_a_record() {
    assert_detected("truncate-within", 1000);
}

#[test]
fn a_stream_that_ends_between_records() {
    assert_detected("truncate", 1000);
}

#[test]
fn a_connection_steered_to_another_rank_is_refused() {
    let lab = lab(2);
    let mut relay = relay(&lab, "other-port");
    let outcome = stream(&lab, "node0:1,node1:2", 1000).finish();
    assert_names_both_peers(&outcome, "steered to another rank");
    relay.await_line("relaying");
    outcome.lacks("streams on node1");
}

#[test]
fn a_connection_steered_to_another_job_is_refused_and_that_job_goes_on() {
    let lab = lab(4);
    let mut other = stream(&lab, "node2:1,node3:1", 1000);
    other.await_line("rank 1 streams");
    let mut relay = relay(&lab, "other-host 10.77.0.4");
    let outcome = stream(&lab, "node0:1,node1:1", 1000).finish();
    assert_names_both_peers(&outcome, "did not prove the key");
    relay.await_line("relaying to 10.77.0.4");
    outcome.lacks("streams on node1");
    lab.sandbox.write("stop", "");
    other.finish().succeeds().prints("stream ok: 2 ranks on 2 hosts");
}
