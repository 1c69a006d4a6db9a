//! What a message advises ends the trouble. Each test meets a message, and then does as it says.

use std::fs;

use secmpi_tests::{Lab, Outcome, Run, Sandbox};

/// The words of the advice that begins with `start`, up to the first character of `ends`.
#[track_caller]
fn advice<'a>(outcome: &'a Outcome, start: &str, ends: &[char]) -> &'a str {
    let text = [&outcome.stderr, &outcome.stdout].into_iter().find(|text| text.contains(start));
    let text = text.unwrap_or_else(|| panic!("no advice {start:?} in\n{outcome}"));
    text[text.find(start).unwrap()..].split(ends).next().unwrap()
}

/// The first command between backquotes that begins with `secmpi` and then `start`, without `secmpi`.
#[track_caller]
fn advised_command<'a>(outcome: &'a Outcome, start: &str) -> &'a str {
    advice(outcome, &format!("secmpi {start}"), &['`']).strip_prefix("secmpi ").unwrap()
}

#[test]
fn a_program_that_a_node_lacks_is_staged_in() {
    let lab = Lab::new(Sandbox::new(), 2);
    let outside = lab.sandbox.script("../programs/hello", "echo hello from $(hostname)");
    lab.sandbox.script("near/hello", "echo hello from $(hostname)");
    lab.admin(1, "mount -n -t tmpfs none ../programs; mount -n -t tmpfs none near");
    for program in [outside.to_str().unwrap(), "near/hello"] {
        let run = |options: &str| lab.secmpi("run", "node0:1,node1:1").words(options).arg(program).run();
        let lacking = run("");
        lacking.fails().says(&format!("node1: there is no {program}"));
        run(advice(&lacking, "--stage-in", &['`'])).succeeds().prints("hello from node1").lacks("there is no");
    }
}

#[test]
fn a_program_with_sockets_of_its_own_is_told_why_it_is_slow() {
    let program = "import os, socket, time
if os.environ['OMPI_COMM_WORLD_RANK'] == '0':
    socket.create_server(('', 7000)).accept()[0].makefile().read()
else:
    while (stream := socket.socket()).connect_ex(('node0', 7000)):
        time.sleep(0.1)
    stream.sendall(bytes(1 << 20))";
    let outcome = Sandbox::new().secmpi("run --local 2 /usr/bin/python3 -c").arg(program).run();
    outcome.succeeds().says("2 ranks did not use sectcp").says("sockets of its own");
}

#[test]
fn doctor_names_the_policy_for_hosts_without_evidence() {
    let lab = Lab::new(Sandbox::new(), 2);
    let doctor = |options: &str| lab.sandbox.secmpi("doctor --host node0,node1 --rsh ./rsh").words(options).run();
    let refused = doctor("");
    doctor(advice(refused.fails(), "--policy unattested", &['`'])).succeeds();
}

#[test]
fn a_job_is_found_by_status_and_ended_as_each_message_says() {
    let sandbox = Sandbox::new();
    for _ in 0..2 {
        sandbox.secmpi("run --local 1 --detach sleep 600").run().succeeds();
    }
    let ambiguous = sandbox.secmpi("stop").run();
    let unknown = sandbox.secmpi("stop nothing").run();
    assert_eq!(advised_command(ambiguous.fails(), "status"), advised_command(unknown.fails(), "status"));
    for line in sandbox.secmpi(advised_command(&unknown, "status")).run().succeeds().stdout.lines() {
        sandbox.secmpi("stop").arg(&line[..8]).run().succeeds();
    }
    sandbox.assert_nothing_left();
}

#[test]
fn a_checkpoint_that_was_cut_off_is_whole_with_a_longer_grace() {
    let sandbox = Sandbox::new();
    let stop_with = |grace: &str| {
        let script = "trap 'sleep 4; echo whole >ck; exit' TERM; echo ready; sleep 600 & wait";
        let mut job = sandbox.secmpi("shell --local 1 --grace").args([grace, "-c", script]).start();
        job.await_line("ready");
        job.signal(rustix::process::Signal::TERM);
        job.finish()
    };
    stop_with("1").fails().says("a longer --grace");
    assert!(!sandbox.path("ck").exists());
    stop_with("100").exits(143).lacks("incomplete");
    assert_eq!(fs::read_to_string(sandbox.path("ck")).unwrap(), "whole\n");
}

#[test]
fn nodes_and_mpirun_are_named_as_the_messages_say() {
    let sandbox = Sandbox::new();
    sandbox.secmpi("shell -c true").run().fails().says("--local");
    let mpirun = secmpi_tests::which("mpirun").unwrap();
    sandbox.secmpi("run --local 1 --mpirun absent true").run().fails().says("give --mpirun");
    sandbox.secmpi("run --local 1 --mpirun").arg(mpirun).arg("true").run().succeeds();
}

#[test]
fn a_volume_is_made_filled_and_searched_as_the_messages_say() {
    let sandbox = Sandbox::new();
    let volume = |words: &str| sandbox.secmpi("volume").words(words).run();
    let follow = |outcome: &Outcome, verb: &str, words: &str| {
        sandbox.secmpi(advised_command(outcome.fails(), &format!("volume {verb}"))).words(words).run()
    };
    sandbox.write("data/file", "text");
    follow(&volume("ls store"), "create", "store").succeeds();
    follow(&volume("create data"), "put", "store data").succeeds();
    follow(&volume("get store absent copy"), "ls", "store").succeeds().prints("data/");
    let snapshots = follow(&volume("get store data copy --snapshot zz"), "snapshots", "store");
    let newest = &snapshots.succeeds().stdout.lines().last().unwrap()[..8];
    volume(&format!("get store data copy --snapshot {newest}")).succeeds();

    sandbox.write("other/data", "a file of the directory's name");
    sandbox.write("other/file/inner", "a directory of the file's name");
    follow(&volume("put store other/file data/file"), "rm", "store data/file").succeeds();
    volume("put store other/file data/file").succeeds();
}
