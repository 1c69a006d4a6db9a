//! `--detach`, and `secmpi attach`, `status` and `stop`.

use std::fs;

use secmpi_tests::{Lab, PATIENCE, Run, Sandbox, eventually};

fn await_status(sandbox: &Sandbox, text: &str) {
    let status = || sandbox.secmpi("status").run();
    eventually(PATIENCE, || status().stdout.contains(text));
    status().succeeds().prints(text);
}

#[test]
fn a_job_outlives_its_command_and_keeps_its_output_and_status() {
    let lab = Lab::new(Sandbox::new(), 2);
    let sandbox = &lab.sandbox;
    let go = sandbox.path("go");
    let script = format!(
        "echo early; until test -e {}; do sleep 0.1; done; mpirun hostname; echo late >&2; echo 1 > out; exit 5",
        go.display()
    );
    for mut secmpi in [lab.secmpi("shell", "node0,node1"), sandbox.secmpi("shell --local 2")] {
        let started = secmpi.words("--detach --stage-out out --receipt receipt.json -c").arg(&script).run();
        let id = started.succeeds().stdout.trim();
        sandbox.secmpi("status").run().prints(id).prints("running");

        let mut watcher = sandbox.secmpi(&format!("attach {id}")).start();
        watcher.await_line("early");
        watcher.interrupt();
        watcher.finish().exits(130).says("the nodes keep the job");

        fs::write(&go, "").unwrap();
        await_status(sandbox, "ended with status 5");
        sandbox.command("sh").args(["-c", "secmpi attach > /dev/full"]).run().fails().says("the nodes keep the job");
        sandbox.secmpi(&format!("attach {id}")).run().exits(5).prints("early\n").prints("node1").says("late");
        sandbox.secmpi("receipt verify receipt.json").run().succeeds().prints("status 5");
        sandbox.secmpi(&format!("attach {id}")).run().fails().says("no job");
        ["go", "out", "receipt.json"].iter().for_each(|name| fs::remove_file(sandbox.path(name)).unwrap());
        lab.assert_nothing_left();
    }
}

#[test]
fn stop_ends_a_job_and_saves_its_results_unless_forced() {
    let lab = Lab::new(Sandbox::new(), 2);
    let sandbox = &lab.sandbox;
    for (stop, saved) in [("stop --force", false), ("stop", true)] {
        let script = "echo 1 > out; echo written; mpirun sleep 600";
        lab.secmpi("shell", "node0,node1").words("--detach --stage-out out -c").arg(script).run().succeeds();
        sandbox.secmpi("attach").start().await_line("written");
        sandbox.secmpi(stop).run().succeeds();
        assert_eq!(sandbox.path("out").exists(), saved);
        sandbox.secmpi("status").run().says("no job");
        lab.assert_nothing_left();
    }
}

#[test]
fn a_node_that_is_lost_while_nobody_watches_ends_the_job_and_is_named() {
    let lab = Lab::new(Sandbox::new(), 2);
    let sandbox = &lab.sandbox;
    lab.secmpi("shell", "node0,node1").words("--detach -c").arg("echo begun; sleep 600").run().succeeds();
    sandbox.secmpi("attach").start().await_line("begun");
    // The node has its own process IDs, so this finds its agent alone.
    lab.admin(1, "for p in /proc/[0-9]*; do if grep -qx secmpi-agent $p/comm; then kill -9 ${p#/proc/}; fi; done");
    await_status(sandbox, "failed: lost node1: its agent has ended");
    sandbox.secmpi("attach").run().fails().prints("begun").says("node1");
    lab.assert_nothing_left();
}

#[test]
fn a_node_that_is_out_of_reach_keeps_its_results_for_later() {
    let lab = Lab::new(Sandbox::new(), 2);
    let sandbox = &lab.sandbox;
    sandbox.script("flaky", r#"test $1 = node1 && test -e down && exit 255; exec ./rsh "$@""#);
    let flags = "--host node0,node1 --rsh ./flaky --policy unattested.toml --detach --stage-out out";
    sandbox.secmpi(&format!("run {flags} sh -c")).arg("hostname > out").run().succeeds();
    await_status(sandbox, "ended with status 0");

    let down = sandbox.write("down", "");
    sandbox.secmpi("attach").run().fails().says("node1").says("the nodes keep the job");
    sandbox.secmpi("stop").run().fails().says("node1").says("the nodes keep the job");
    fs::remove_file(down).unwrap();
    sandbox.secmpi("stop").run().succeeds().says("ended with status 0");
    let results = ["out", "out.node1"].map(|name| fs::read_to_string(sandbox.path(name)).unwrap());
    assert_eq!(results, ["node0\n", "node1\n"]);
    lab.assert_nothing_left();
}

#[test]
fn standing_agents_keep_a_detached_job_and_take_no_other_meanwhile() {
    let lab = Lab::new(Sandbox::new(), 3);
    let secmpi = |words: &str| lab.command(2, "secmpi").words(words).run();
    let serve = format!("secmpi-agent serve --owner {} --user", secmpi("attest key").succeeds().stdout);
    let user = lab.command(0, "id").arg("-un").run();
    let _agents = [0, 1].map(|node| lab.serve(node, 7420, &format!("{serve} {}", user.stdout)));
    lab.sandbox.write("cluster.toml", "version = 1\nnode = [{name = 'node0', slots = 1}, {name = 'node1', slots = 1}]");
    let run = |words: &str| secmpi(&format!("run --cluster . --policy unattested.toml {words}"));

    let started = run("--detach hostname");
    let id = started.succeeds().stdout.trim();
    run("true").fails().says(&format!("busy with job {id}"));
    secmpi("attach").succeeds().prints("node0").prints("node1");
    run("true").succeeds();
}

#[test]
fn a_job_record_of_a_newer_format_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("../home/.config/secmpi/jobs/abcd.json", r#"{"version": 4}"#);
    sandbox.secmpi("attach abcd").run().fails().says("format version 4").says("upgrade secmpi");
}

#[test]
fn a_node_with_another_key_than_it_was_admitted_with_is_not_attached_to() {
    let sandbox = Sandbox::new();
    sandbox.secmpi("shell --local 1 --detach -c").arg("echo output").run().succeeds();
    let record = sandbox.command("find").arg(sandbox.home()).words("-path */jobs/* -name *.json").run().stdout;
    let (record, genuine) = (record.trim(), fs::read_to_string(record.trim()).unwrap());
    let mut state: serde_json::Value = serde_json::from_str(&genuine).unwrap();
    state["nodes"][0]["key"] = "07".repeat(32).into();
    fs::write(record, state.to_string()).unwrap();
    sandbox.secmpi("attach").run().fails().says("no node answers for the job").lacks("output");
    fs::write(record, genuine).unwrap();
    sandbox.secmpi("attach").run().succeeds().prints("output");
    sandbox.assert_nothing_left();
}
