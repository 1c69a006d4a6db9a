//! Advice about starting a job, returning to it and ending it.

use std::fs;

use secmpi_tests::{Lab, PATIENCE, Run, Sandbox, advice, advised_command, eventually};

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
    sandbox.secmpi("shell --local 1 -c true").run().succeeds();
    let mpirun = secmpi_tests::which("mpirun").unwrap();
    sandbox.secmpi("run --local 1 --mpirun absent true").run().fails().says("give --mpirun");
    sandbox.secmpi("run --local 1 --mpirun /bin/true true").run().fails().says("check --mpirun");
    sandbox.secmpi("run --local 1 --mpirun").arg(mpirun).arg("true").run().succeeds();
}

#[test]
fn a_detached_job_is_given_a_command_and_returned_to() {
    let sandbox = Sandbox::new();
    let on_a_terminal = |line: &str| sandbox.command("script").args(["-qec", line, "/dev/null"]).run();
    on_a_terminal("secmpi shell --local 1 --detach").fails().prints("give it a command with -c");
    let detached = on_a_terminal("secmpi shell --local 1 --detach -c 'echo result'");
    let attach = advice(detached.succeeds(), "secmpi attach", &['\r', '\n']);
    sandbox.command("env").words(attach).run().succeeds().prints("result");
    sandbox.assert_nothing_left();
}

#[test]
fn results_that_were_misnamed_are_fetched_or_dropped() {
    let sandbox = Sandbox::new();
    let run = |file| sandbox.secmpi("run --local 1 --stage-out misspelt touch").arg(file).run();
    let attach = advised_command(run("wanted").fails(), "attach").replace("PATH", "wanted");
    sandbox.secmpi(&attach).run().succeeds();
    sandbox.secmpi(advised_command(run("unwanted").fails(), "stop --force")).run().succeeds();
    assert!(sandbox.path("wanted").exists() && !sandbox.path("unwanted").exists());
    sandbox.assert_nothing_left();
}

#[test]
fn while_a_node_is_out_of_reach_the_files_of_the_others_are_copied() {
    let lab = Lab::new(Sandbox::new(), 2);
    let sandbox = &lab.sandbox;
    sandbox.script("flaky", r#"test -e down-$1 && exit 255; exec ./rsh "$@""#);
    let flags = "--host node0,node1 --rsh ./flaky --policy unattested --detach --stage-out *.out";
    sandbox.secmpi(&format!("run {flags} sh -c")).arg("touch $(hostname).out").run().succeeds();
    assert!(eventually(PATIENCE, || sandbox.secmpi("status").run().stdout.contains("ended with status 0")));

    let down = sandbox.write("down-node1", "");
    let undecided = sandbox.secmpi("attach").run();
    let fetched = sandbox.secmpi(advised_command(undecided.fails(), "fetch")).run();
    let found = sandbox.command("find").words("-name node0.out").run();
    fetched.check(!found.stdout.is_empty(), "a copy of node0.out");

    fs::remove_file(down).unwrap();
    sandbox.secmpi(advised_command(&undecided, "stop")).run().succeeds();
    assert!(sandbox.path("node1.out").exists());
    lab.assert_nothing_left();
}

#[test]
fn a_service_outside_the_job_is_reached_with_allow() {
    let lab = Lab::new(Sandbox::new(), 2);
    let _server = lab.serve(1, 8000, "socat TCP-LISTEN:8000,fork EXEC:hostname");
    for service in ["10.77.0.2:8000", "node1:8000"] {
        let run =
            |options: &str| lab.secmpi("run", "node0:1").words(&format!("{options} socat -u TCP:{service} -")).run();
        let refused = run("");
        // For a name that could not be looked up, the port is not known.
        let allowed = advice(refused.fails(), "--allow ", &['\n']).split(' ').nth(1).unwrap().replace("PORT", "8000");
        run(&format!("--allow {allowed}")).succeeds().prints("node1");
    }
}
