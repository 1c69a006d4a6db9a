//! Silence is waited out. Death is not.

use std::time::Duration;

use secmpi_tests::{Job, Mpi, Outcome, Run, advice};

use crate::site::{DESK, LAPTOP, Site, WAIT, checkpoint, under_both_open_mpis};

/// Ranks spin while they wait for a peer.
const STEPS: &str = "--stage-out ck nice -n 19 ./steps";

fn a_communicating_job_outlasts_a_cut_link(mpi: &Mpi) {
    let site = Site::standing();
    let mut job = site.run(&format!("{} {STEPS} 200", site.add_steps(mpi))).start();
    job.await_line("rank 1 did step 9");
    site.lab.cut_link(1);
    job.await_line_within("node1 is silent", Duration::from_secs(30));
    std::thread::sleep(Duration::from_secs(5));
    site.lab.mend_link(1);
    let outcome = job.finish();
    site.assert_ends(outcome.lacks("authentication"), 0);
    for rank in 0..2 {
        let lines = outcome.stdout.lines().filter_map(|line| line.strip_prefix(&format!("rank {rank} did step ")));
        outcome.check(lines.eq((9..=208).map(|step| step.to_string())), "each line once, and in order");
        assert_eq!(site.read(&format!("ck/{rank}")), checkpoint(208, rank));
    }
    site.assert_given_up();
}
under_both_open_mpis!(a_communicating_job_outlasts_a_cut_link);

#[test]
fn an_outage_beyond_the_patience_is_called_one_and_the_silent_nodes_files_wait() {
    let site = Site::standing();
    let mut job = site.run(&format!("--patience 8 {} {STEPS} 9000", site.add_steps(&Mpi::system()))).start();
    job.await_line("rank 1 did step 9");
    site.lab.cut_link(1);
    let outcome = job.finish();
    outcome.fails().says("node1").lacks("authentication").says("the nodes keep the job");
    site.lab.mend_link(1);
    let outcome = site.secmpi("attach").run();
    site.assert_ends(outcome.fails().lacks("authentication"), outcome.code.unwrap());
    site.assert_given_up();
}

#[test]
fn a_job_that_a_silent_node_may_still_hold_is_stopped_as_advised() {
    let site = Site::standing();
    // The input takes a minute to send, so the outage comes before the job can start.
    site.lab.admin(DESK, "tc qdisc add dev eth0 root tbf rate 1mbit burst 32k latency 50ms");
    site.lab.admin(DESK, "head -c 8M /dev/urandom > input");
    let mut job = site.run("--patience 6 --stage-in input true").start();
    job.await_line("admitted");
    site.lab.cut_link(1);
    let outcome = job.finish();
    outcome.fails().says("a node may still hold the job: run `secmpi stop ");

    site.lab.mend_link(1);
    let advised = advice(&outcome, "secmpi stop ", &['`']);
    site.command(advised).run().succeeds();
    site.assert_given_up();
}

/// Starts a job that writes `out` once the gate is open.
fn waiting(site: &Site, flags: &str) -> Job {
    let mut job = site.script(flags, &format!("echo on $(hostname); {WAIT}; hostname > out; echo done")).start();
    job.await_lines(["on node0", "on node1"]);
    job
}

#[track_caller]
fn assert_delivered(site: &Site, outcome: &Outcome) {
    site.assert_ends(outcome.prints("done\ndone\n").lacks("authentication"), 0);
    assert_eq!([site.read("out"), site.read("out.node1")], ["node0\n", "node1\n"]);
    site.assert_given_up();
}

/// The job ends while its owner stands still.
fn with_stopped_owner(site: &Site, flags: &str, seconds: u64) -> Outcome {
    let mut job = waiting(site, flags);
    let owner = site.find(DESK, &["secmpi"]);
    site.lab.signal(DESK, "STOP", owner.clone());
    site.open_gate();
    std::thread::sleep(Duration::from_secs(seconds));
    site.lab.signal(DESK, "CONT", owner);
    job.finish()
}

#[test]
fn an_owner_who_is_stopped_for_a_while_gets_the_results() {
    let site = Site::standing();
    assert_delivered(&site, &with_stopped_owner(&site, "--stage-out out", 25));
}

#[test]
fn an_owner_who_is_stopped_beyond_the_patience_can_return_for_them() {
    let site = Site::standing();
    with_stopped_owner(&site, "--patience 6 --stage-out out", 12).exits(1).says("secmpi attach");
    site.assert_ends(&site.secmpi("attach").run(), 0);
    assert_eq!(site.read("out.node1"), "node1\n");
}

#[test]
fn a_job_goes_on_when_its_logins_are_killed() {
    let site = Site::with_logins();
    let mut job = waiting(&site, "--stage-out out");
    for node in 0..2 {
        let logins = site.find(node, &["secmpi-login"]);
        assert_eq!(logins.len(), 1);
        site.lab.signal(node, "KILL", logins);
    }
    site.open_gate();
    assert_delivered(&site, &job.finish());
}

#[test]
fn a_job_goes_on_when_its_owner_is_killed() {
    let site = Site::with_logins();
    drop(waiting(&site, "--stage-out out"));
    site.await_status("running");
    site.open_gate();
    assert_delivered(&site, &site.secmpi("attach").run());
}

#[test]
fn the_owner_returns_from_another_address() {
    let site = Site::standing();
    let _stranded = waiting(&site, "--stage-out out");
    site.lab.cut_link(DESK);
    site.open_gate();
    assert_delivered(&site, &site.lab.command(LAPTOP, "secmpi").arg("attach").run());
}

#[test]
fn results_wait_for_the_stated_time_and_no_longer() {
    let site = Site::with_logins();
    drop(waiting(&site, "--keep 2 --stage-out out"));
    site.open_gate();
    site.assert_hosts_are_clean();
    site.secmpi("attach").run().fails().says("its agent has ended");
    assert!(!site.has("out") && !site.has("receipt.json"));
}

#[test]
fn a_dead_node_ends_the_job_at_once_and_its_checkpoint_is_not_mixed_with_the_owners() {
    let site = Site::with_logins();
    let script = format!("echo 16 > ck/$OMPI_COMM_WORLD_RANK; echo on $(hostname); {WAIT}");
    let mut job = site.script(&format!("{} --stage-out ck", site.add_steps(&Mpi::system())), &script).start();
    job.await_lines(["on node0", "on node1"]);
    site.lab.signal(1, "KILL", site.find(1, &["secmpi-agent"]).first().copied());
    let outcome = job.finish_within(Duration::from_secs(30));
    let id = site.assert_ends(outcome.says("node1").says("secmpi-incomplete-"), 1);
    assert_eq!([site.read("ck/0"), site.read("ck/1")], [checkpoint(8, 0), checkpoint(8, 1)]);
    assert_eq!(site.read(&format!("secmpi-incomplete-{id}/ck/0")), "16\n");
    site.assert_given_up();
}

#[test]
fn a_node_that_loses_its_sandbox_after_the_end_does_not_hold_up_the_others_results() {
    let site = Site::with_logins();
    site.script("--detach --stage-out *.out", "touch $(hostname).out").run().succeeds();
    site.await_status("ended with status 0");
    site.lab.signal(1, "KILL", site.find(1, &["secmpi-init"]));
    site.await_status("failed: node1 lost the job's sandbox");
    site.assert_ends(&site.secmpi("attach").run(), 1);
    assert!(site.has("node0.out"));
    site.assert_given_up();
}
