//! Cluster directories that 0.2.0 wrote can be listed and taken down. The samples lack their boot files and TPMs.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::thread;

use secmpi_tests::{PATIENCE, Run, Sandbox, eventually, repository};

/// A sandbox with a copy of the sample as `c`.
fn with_sample(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.command("cp").arg("-rT").arg(repository("tests/released/0.2.0").join(name)).arg("c").run().succeeds();
    sandbox
}

#[track_caller]
fn assert_comes_down(sandbox: &Sandbox) {
    sandbox.secmpi("vm down --cluster c").run().succeeds();
    assert_eq!(fs::read_dir(sandbox.path("c")).unwrap().count(), 0);
}

#[test]
fn guests_of_0_2_0_whose_supervisor_has_ended() {
    let sandbox = with_sample("vm-cluster");
    sandbox.secmpi("policy check c/policy.toml").run().succeeds();
    sandbox.secmpi("vm list --cluster c").run().fails().says("not running");
    assert_comes_down(&sandbox);
}

/// That supervisor takes one request on each connection, and answers every request with its nodes, without a line end.
#[test]
fn guests_of_0_2_0_that_still_run() {
    const NODES: &str = r#"[{"name":"node0","agent":"127.0.0.1:45363","address":"10.77.0.1","state":"ready","pid":4242,"start_seconds":20.1,"restored":false,"silent_seconds":0}]"#;
    let sandbox = with_sample("vm-cluster");
    let control = UnixListener::bind(sandbox.path("c/guests/control")).unwrap();
    let supervisor = thread::spawn(move || {
        let mut requests = Vec::new();
        for mut client in control.incoming().flatten().take(2) {
            requests.push(BufReader::new(&client).lines().next().unwrap().unwrap());
            client.write_all(NODES.as_bytes()).unwrap();
        }
        requests
    });
    let listing = sandbox.secmpi("vm list --cluster c").run();
    listing.succeeds().prints("node0    127.0.0.1:45363        10.77.0.1       ready, booted in 20.1 s");
    assert_comes_down(&sandbox);
    assert_eq!(supervisor.join().unwrap(), [r#""List""#, r#""Down""#]);
}

#[test]
fn an_arm_cluster_of_0_2_0_whose_supervisor_has_ended() {
    let sandbox = with_sample("arm-cluster");
    sandbox.secmpi("policy check c/policy.toml").run().succeeds();
    sandbox.secmpi("vm list --cluster c").run().succeeds().prints("node1/rank: off");
    assert_comes_down(&sandbox);
}

/// That supervisor holds a lock on the file `running`, and ends when the file is gone.
#[test]
fn an_arm_cluster_of_0_2_0_that_still_runs() {
    let sandbox = with_sample("arm-cluster");
    let running = sandbox.path("c/arm/running");
    let lock = File::open(&running).unwrap();
    lock.lock().unwrap();
    sandbox.secmpi("vm list --cluster c").run().succeeds().prints("node1/rank: up, at 127.0.0.1:44643");

    let mut down = sandbox.secmpi("vm down --cluster c").start();
    assert!(eventually(PATIENCE, || !running.exists()));
    assert!(down.is_running() && sandbox.path("c/arm").exists(), "the files must stay until the boards are off");
    drop(lock);
    down.finish().succeeds();
    assert_eq!(fs::read_dir(sandbox.path("c")).unwrap().count(), 0);
}
