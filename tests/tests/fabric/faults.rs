//! A carrier or a fabric that misbehaves ends the job, which names the node. The program never sees wrong data.

use std::fs;

use secmpi_tests::{Job, Lab, Outcome, Run, Sandbox, repository};

fn lab() -> Lab {
    Lab::new(Sandbox::new().with_program("stream.c"), 2)
}

/// Runs a stream from node0 to node1, whose carriers load `tests/fabric/faulty.c` as their libfabric.
fn stream_with_fault(lab: &Lab, fault: &str, options: &str) -> Job {
    let sandbox = &lab.sandbox;
    let found = sandbox.command("cc").arg("-print-file-name=libfabric.so.1").run();
    let real = fs::canonicalize(found.succeeds().stdout.trim()).unwrap();
    fs::create_dir(sandbox.path("faulty")).unwrap();
    let mut compiler = sandbox.command("cc");
    compiler.arg(format!("-DREAL={real:?}")).arg(repository("tests/fabric/faulty.c"));
    compiler.words("-Wall -Wextra -Werror -shared -fPIC -o faulty/libfabric.so.1").run().succeeds();

    let mut secmpi = lab.secmpi("run", "node0:1,node1:1");
    secmpi.env("LD_LIBRARY_PATH", sandbox.path("faulty")).env("FI_TEST_FAULT", fault);
    // The ranks' own MPI may load libfabric too, and gets the real one.
    secmpi.words(&format!("--fabric tcp {options} env -u LD_LIBRARY_PATH ./stream 1000 stop")).start()
}

#[track_caller]
fn assert_explains(outcome: &Outcome, words: &[&str]) {
    let explains = |line: &str| words.iter().all(|word| line.contains(word));
    outcome.fails().lacks("CORRUPT").check(outcome.stderr.lines().any(explains), &format!("a line with {words:?}"));
}

#[track_caller]
fn assert_detected(fault: &str, options: &str, words: &[&str]) {
    let lab = lab();
    assert_explains(&stream_with_fault(&lab, fault, options).finish(), words);
    lab.assert_nothing_left();
}

#[test]
fn an_altered_record() {
    assert_detected("alter", "", &["authentication failed", "node0", "node1"]);
}

#[test]
fn a_replayed_record() {
    assert_detected("replay", "", &["authentication failed", "node0", "node1"]);
}

#[test]
fn a_record_that_is_cut_from_its_stream() {
    assert_detected("cut", "", &["authentication failed", "node0", "node1"]);
}

#[test]
fn a_carrier_that_lies_about_an_index() {
    assert_detected("index", "", &["node0", "cannot trust its node's carrier", "an index is out of range"]);
}

#[test]
fn a_carrier_that_lies_about_a_length() {
    assert_detected("length", "", &["node0", "cannot trust its node's carrier", "a frame is malformed"]);
}

#[test]
fn a_carrier_that_lies_about_a_slot() {
    assert_detected("slot", "", &["node0", "cannot trust its node's carrier", "a frame is malformed"]);
}

#[test]
fn a_datagram_that_the_fabric_loses() {
    let words = ["node0 lost its link to node1 on the fabric", "has not arrived within 10 s"];
    assert_detected("lose", "--patience 10", &words);
}

#[test]
fn a_carrier_that_dies() {
    let lab = lab();
    let mut job = lab.secmpi("run", "node0:1,node1:1").words("--fabric tcp ./stream 1000 stop").start();
    job.await_line("rank 1 streams");
    let carriers = lab.processes(1).into_iter().filter(|(_, name)| name == "secmpi-carrier");
    let carriers = Vec::from_iter(carriers.map(|(id, _)| id));
    assert_eq!(carriers.len(), 1);
    lab.signal(1, "KILL", carriers);
    let outcome = job.finish();
    // On a slow machine, node0 may be the first to say that its link to that carrier has failed.
    let names_node1 = ["the carrier of node1 has died (signal: 9", "lost its link to node1 on the fabric"];
    outcome.fails().check(names_node1.iter().any(|text| outcome.stderr.contains(text)), "that node1 is named");
    lab.assert_nothing_left();
}
