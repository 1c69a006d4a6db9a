//! The command's status, its last line and the receipt agree, and say 0 only if all went well.

use secmpi_tests::{Mpi, Run};

use crate::site::{Site, WAIT, under_both_open_mpis, using};

/// Open MPI 5 itself exits with 0 when the younger of its two daemons on a node dies.
fn a_killed_daemon_is_no_success(mpi: &Mpi) {
    for is_youngest in [true, false] {
        let site = Site::with_logins();
        let mut job = site.script(&using(mpi), &format!("echo on $(hostname); {WAIT}; echo done")).start();
        job.await_lines(["on node0", "on node1"]);
        let daemons = site.find(1, &["orted", "prted"]);
        site.lab.signal(1, "KILL", if is_youngest { daemons.last() } else { daemons.first() }.copied());
        site.open_gate();
        let outcome = job.finish();
        // The older one only waits for the younger, so the ranks may all end well without it.
        let is_whole = !is_youngest && outcome.stdout.matches("done").count() == 2;
        outcome.check(outcome.code != Some(0) || is_whole, "a failure");
        site.assert_ends(&outcome, outcome.code.unwrap());
        site.assert_given_up();
    }
}
under_both_open_mpis!(a_killed_daemon_is_no_success);

#[test]
fn an_mpirun_that_hangs_after_sigterm_does_not_keep_the_job() {
    end_an_mpirun_that_hangs("TERM");
}

#[test]
fn an_mpirun_that_hangs_after_sighup_does_not_keep_the_job() {
    end_an_mpirun_that_hangs("HUP");
}

fn end_an_mpirun_that_hangs(signal: &str) {
    let Some(mpi) = Mpi::version_5() else { return };
    let site = Site::with_logins();
    let mut job = site.script(&using(&mpi), &format!("echo on $(hostname); {WAIT}")).start();
    job.await_lines(["on node0", "on node1"]);
    site.lab.signal(1, "STOP", site.find(1, &["prted"]));
    site.lab.signal(0, signal, site.find(0, &["prterun", "prte"]));
    let outcome = job.finish();
    site.assert_ends(outcome.fails(), outcome.code.unwrap());
    site.assert_given_up();
}

#[test]
fn a_missing_result_is_no_success() {
    let site = Site::with_logins();
    let outcome = site.script("--stage-out out --stage-out absent", "touch out").run();
    site.assert_ends(outcome.says("no node has a file that matches \"absent\""), 1);
    site.secmpi("receipt verify receipt.json")
        .run()
        .succeeds()
        .prints("failed: no node has a file that matches \"absent\"");
    site.assert_given_up();
}

#[test]
fn a_link_that_is_left_out_is_no_success_and_what_it_led_to_can_still_be_fetched() {
    let site = Site::with_logins();
    let outcome = site.script("--stage-out out", "mkdir out; echo dear > data; ln -s ../data out/link").run();
    site.assert_ends(outcome.says("out/link on node0 is a link"), 1);
    site.assert_ends(&site.secmpi("attach --stage-out out --stage-out data").run(), 0);
    assert_eq!(site.read("out/link"), "dear\n");
    site.assert_given_up();
}

#[test]
fn output_beyond_what_a_node_keeps_waits_for_its_reader() {
    let site = Site::with_logins();
    let flood = "echo first; head -c 270000000 /dev/zero; echo last";
    site.secmpi(&format!("shell {} --receipt receipt.json --detach -c", site.nodes())).arg(flood).run().succeeds();
    site.await_status("waiting for `secmpi attach`");
    let outcome = site.command("bash -o pipefail -c").arg("secmpi attach | wc -c").run();
    site.assert_ends(outcome.prints("270000011"), 0);
}

#[test]
fn the_receipt_holds_the_programs_digest_and_checks_the_results() {
    let site = Site::with_logins();
    site.lab.sandbox.script("app", "hostname > out");
    site.assert_ends(&site.run("--stage-in app -np 2 ./app").run(), 0);
    let digest = site.command("sha256sum app").run().stdout;
    let verify = || site.secmpi("receipt verify receipt.json --files .").run();
    verify().succeeds().prints(&format!("program ./app, sha256 {}", &digest[..64])).prints("allowed: none");
    site.lab.sandbox.write("out.node1", "node2\n");
    verify().fails().says("out.node1: its contents differ");

    site.assert_ends(&site.run("./app").run(), 0);
    verify().succeeds().prints(&format!("program ./app, sha256 {}", &digest[..64]));
}

/// A script stands for a launcher that the guard cannot see into, or that loses a daemon without noticing.
#[test]
fn an_mpirun_that_exits_with_0_without_its_ranks_is_no_success() {
    let site = Site::with_logins();
    let run = |script: &str| {
        let launcher = site.lab.sandbox.script("launcher", script);
        site.run(&format!("--mpirun {} -np 2 true", launcher.display())).run()
    };
    site.assert_ends(run("true").says("no rank was seen to start"), 1);
    // Rank 0 of a world of three reports its start and its end, as the guard does.
    let report = |line: &str| format!("echo {line} | socat -t 60 - UNIX:${{SECMPI_AGENT_SOCKET%/*}}/events");
    let outcome = run(&format!("{}; {}", report("rank 5 6 0 3"), report("ended 5 6 0")));
    site.assert_ends(outcome.says("mpirun launched 3 ranks, and secmpi saw only 1 exit with status 0"), 1);
    site.secmpi(&format!("run {} -- --version", site.nodes())).run().succeeds().prints("Open MPI");
}
