//! Many commands may watch one job at once, and none disturbs it.

use rustix::process::Signal;
use secmpi_tests::{Job, Mpi, PATIENCE, Run, eventually};
use serde_json::Value;

use crate::site::{Site, WAIT, checkpoint};

/// Starts a job that writes `out` once the gate is open. Returns it with its ID.
fn waiting(site: &Site) -> (Job, String) {
    let script = format!("echo on $(hostname); echo MARKER >&2; {WAIT}; hostname > out; echo done");
    let mut job = site.script("--stage-out out", &script).env("SETTING", "MARKER").start();
    job.await_lines(["on node0", "on node1"]);
    (job, id_of(site))
}

fn stepping(site: &Site, flags: &str) -> (Job, String) {
    let mut job =
        site.run(&format!("{} {flags} --stage-out ck nice ./steps 90000", site.add_steps(&Mpi::system()))).start();
    job.await_lines(["rank 0 did step 10", "rank 1 did step 10"]);
    (job, id_of(site))
}

fn id_of(site: &Site) -> String {
    site.secmpi("status").run().succeeds().stdout[..8].to_owned()
}

fn status(site: &Site, id: &str) -> Value {
    serde_json::from_str(&site.secmpi(&format!("status {id} --json")).run().succeeds().stdout).unwrap()
}

fn attached(site: &Site) -> Job {
    let mut watcher = site.secmpi("attach").start();
    watcher.await_line("this one watches");
    watcher
}

#[test]
fn watchers_come_and_go_and_the_run_fetches_the_results() {
    for site in [Site::with_logins(), Site::standing()] {
        let (mut job, id) = waiting(&site);
        let mut interrupted = attached(&site);
        let killed = attached(&site);
        let mut watchers = [attached(&site), attached(&site)];
        let mut follower = site.secmpi(&format!("logs {id} --follow")).start();
        follower.await_lines(["on node0", "on node1"]);
        interrupted.interrupt();
        interrupted.finish().exits(130);
        drop(killed);
        site.secmpi(&format!("logs {id}")).run().succeeds().prints("on node1").says("MARKER").lacks("done");

        site.open_gate();
        site.assert_ends(job.finish().prints("done\ndone\n").says("staged out"), 0);
        for watcher in &mut watchers {
            site.assert_ends(watcher.finish().prints("done\ndone\n").lacks("staged out"), 0);
        }
        follower.finish().succeeds().prints("done\ndone\n");
        assert_eq!(site.read("out.node1"), "node1\n");
        site.assert_given_up();
    }
}

#[test]
fn a_watcher_fetches_the_results_if_the_run_is_killed() {
    let site = Site::with_logins();
    let (job, _) = waiting(&site);
    let mut watcher = attached(&site);
    drop(job);
    site.open_gate();
    site.assert_ends(watcher.finish().says("staged out"), 0);
    assert_eq!(site.read("out.node1"), "node1\n");
    site.assert_given_up();
}

#[test]
fn a_watcher_that_reads_nothing_does_not_hold_up_the_program() {
    let site = Site::with_logins();
    let flood = format!("echo begun >&2; {WAIT}; head -c 20000000 /dev/zero");
    let line = format!("secmpi shell {} -c '{flood}' | wc -c", site.nodes());
    let mut job = site.command("bash -o pipefail -c").arg(line).start();
    job.await_line("begun");
    let mut stalled = site.command("sh -c").arg("secmpi attach | sleep 600").start();
    stalled.await_line("this one watches");
    site.open_gate();
    job.finish().succeeds().prints("20000000");
}

#[test]
fn a_watcher_says_that_its_own_wishes_were_not_met() {
    let site = Site::with_logins();
    let (mut job, _) = waiting(&site);
    let mut watcher = site.secmpi("attach --results elsewhere").start();
    watcher.await_line("this one watches");
    site.open_gate();
    job.finish().succeeds();
    watcher.finish().exits(1).says("--results and --receipt had no effect");
}

#[test]
fn stop_has_the_run_fetch_the_checkpoint_and_write_the_receipt() {
    let site = Site::with_logins();
    let (mut job, _) = stepping(&site, "");
    site.assert_states(site.secmpi("stop").run().succeeds().lacks("staged out"), 143);
    let outcome = job.finish();
    site.assert_ends(outcome.says("stopping the job").says("staged out"), 143);
    let saved = outcome.stdout.lines().find_map(|line| line.strip_prefix("rank 0 saved step ")).unwrap();
    assert_eq!(site.read("ck/1"), checkpoint(saved.parse().unwrap(), 1));
    site.assert_given_up();
}

#[test]
fn a_checkpoint_that_is_cut_off_is_called_so() {
    let site = Site::with_logins();
    let script = format!("trap '' TERM; echo half > ck; echo on $(hostname); {WAIT}");
    let mut job = site.script("--grace 1 --stage-out ck", &script).start();
    job.await_lines(["on node0", "on node1"]);
    site.secmpi("stop").run().exits(1).says("a checkpoint that it was writing is incomplete");
    site.assert_ends(job.finish().says("killed on node0, node1 when the grace period ended"), 143);
    site.secmpi("receipt verify receipt.json").run().succeeds().prints("is incomplete");
}

#[test]
fn forcing_a_stop_tells_the_run() {
    let site = Site::with_logins();
    let (mut job, _) = waiting(&site);
    site.secmpi("stop --force").run().succeeds();
    job.finish().exits(1).says("another secmpi command has ended the job");
    assert!(!site.has("receipt.json"));
    site.assert_given_up();
}

#[test]
fn status_shows_ranks_and_bytes_while_the_job_runs() {
    let site = Site::with_logins();
    let (mut job, id) = stepping(&site, "");
    let before = status(&site, &id);
    assert_eq!([&before["ranks_launched"], &before["ranks_running"], &before["nodes"][1]["ranks_running"]], [2, 2, 1]);
    assert_eq!(
        [&before["condition"], &before["nodes"][1]["name"], &before["nodes"][1]["level"]],
        ["running", "node1", "unattested"]
    );
    assert!(before["is_driven"] == true && before["bytes_private"].as_u64() > Some(0));
    // Each rank has sent a message of 64 KiB in each of its first two steps.
    assert!(before["bytes_sectcp"].as_u64() > Some(4 << 16));
    let has_grown = |field: &str| status(&site, &id)[field].as_u64() > before[field].as_u64();
    assert!(eventually(PATIENCE, || has_grown("bytes_sectcp") && has_grown("seconds_running")));
    site.secmpi(&format!("status {id}")).run().prints("2 launched, 2 running").prints("node1  unattested  running  1");
    job.signal(Signal::TERM);
    job.finish().exits(143);
}

#[test]
fn status_shows_the_age_of_the_last_snapshot() {
    let site = Site::with_logins();
    site.secmpi("volume create store").run().succeeds();
    let mut job =
        site.script("--volume store --snapshot-every 1 -np 1", &format!("echo 1 > a; echo written; {WAIT}")).start();
    job.await_line("written");
    let id = id_of(&site);
    assert!(eventually(PATIENCE, || status(&site, &id)["volume"]["snapshot_age_seconds"].as_u64() >= Some(1)));
    let snapshot = status(&site, &id)["volume"]["snapshot"].as_str().unwrap()[..8].to_owned();
    site.secmpi(&format!("status {id}")).run().prints(&format!("snapshot:  {snapshot}, taken 0:00:"));
    site.open_gate();
    job.finish().succeeds();
}

#[test]
fn agents_log_the_jobs_life_and_none_of_its_data() {
    let site = Site::with_logins();
    let (mut job, id) = waiting(&site);
    site.secmpi(&format!("exec {id} -- ./MARKER MARKER")).run().fails().says("MARKER");
    site.secmpi(&format!("fetch {id} MARKER")).run().fails();
    let logs = site.secmpi(&format!("logs {id} --agents")).run();
    logs.succeeds().lacks("MARKER").lacks("hostname");
    for node in ["node0: ", "node1: "] {
        let has_line = |text| logs.stdout.lines().any(|line| line.starts_with(node) && line.contains(text));
        logs.check(has_line("the job is running") && has_line("RankStarted"), "each node's steps");
    }
    logs.prints("a request failed");
    site.secmpi(&format!("-v status {id}")).run().succeeds().says("a session has begun");
    site.open_gate();
    job.finish().succeeds();
}

#[test]
fn exec_runs_in_the_sandbox_of_the_node_that_is_named_and_the_receipt_counts_it() {
    let site = Site::with_logins();
    let (mut job, id) = waiting(&site);
    let exec = |words: &str| site.secmpi(&format!("exec {id} {words}"));
    exec("-- hostname").run().succeeds().prints("node0");
    let script = "hostname; echo $SETTING; tr a-z A-Z; touch made; echo late >&2; exit 7";
    exec("--node node1 -- sh -c")
        .arg(script)
        .start()
        .send("input\n")
        .finish()
        .exits(7)
        .prints("node1\nMARKER\nINPUT\n")
        .says("late");
    exec("--node node1 -- ls").run().succeeds().prints("made");
    exec("--node node7 -- true").run().fails().says("its nodes are node0, node1");

    // A command whose owner leaves is hung up on.
    let mut left = exec("-- sh -c").arg("echo begun; exec tail -f /dev/null").start();
    left.await_line("begun");
    left.signal(Signal::TERM);
    left.finish().exits(143);
    assert!(eventually(PATIENCE, || site.find(0, &["tail"]).is_empty()));

    site.open_gate();
    site.assert_ends(&job.finish(), 0);
    let receipt: Value = serde_json::from_str(&site.read("receipt.json")).unwrap();
    assert_eq!(receipt["exec_commands"], 4);
}

#[test]
fn gdb_strace_and_top_work_on_a_rank_and_do_not_prolong_the_grace_period() {
    let site = Site::with_logins();
    let (mut job, id) = stepping(&site, "--grace 600");
    let exec = |script: &str| site.secmpi(&format!("exec {id} --node node1 -- sh -c")).arg(script).run();
    exec("gdb -q -batch -ex bt -p $(pgrep -x steps)").succeeds().prints(" main (");
    exec("timeout 2 strace -p $(pgrep -x steps) 2>&1").prints("did step");

    let line = format!("stty rows 31 cols 99; secmpi exec {id} --node node1 -- sh");
    let mut terminal = site.command("TERM=xterm script -qec").args([&line, "/dev/null"]).start();
    terminal.send("echo size $(stty size)\n").await_line("size 31 99");
    terminal.send("top -n 1; echo; echo back$((1+2))\n").await_lines(["steps", "back3"]);

    // An interactive shell ignores SIGTERM.
    job.signal(Signal::TERM);
    site.assert_ends(job.finish().prints("rank 1 saved step").lacks("incomplete"), 143);
    terminal.finish();
}

#[test]
fn exec_is_refused_once_the_job_is_over() {
    let site = Site::with_logins();
    site.script("--detach", "true").run().succeeds();
    site.await_status("ended with status 0");
    site.secmpi("exec -- true").run().fails().says("the job is over");
    site.assert_ends(&site.secmpi("attach").run(), 0);
}
