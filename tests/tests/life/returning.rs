//! Detached jobs: their input, their output, and their nodes' standing when the owner returns.

use std::fs;

use rustix::process::Signal;
use secmpi_tests::{PATIENCE, Run, Sandbox, eventually};

use crate::site::{DESK, Site};

#[test]
fn stop_shows_the_output_of_a_job_that_has_ended() {
    let site = Site::with_logins();
    site.script("--detach", "echo from $(hostname)").run().succeeds();
    site.await_status("ended with status 0");
    site.assert_ends(site.secmpi("stop").run().prints("from node0").prints("from node1"), 0);
    site.assert_given_up();
}

#[test]
fn piped_input_is_carried_even_if_it_comes_late() {
    let site = Site::with_logins();
    for feed in ["seq 100000", "seq 50000; sleep 2; seq 50001 100000"] {
        let line = format!("({feed}) | secmpi run {} --detach -np 1 wc -l", site.nodes());
        site.command("sh -c").arg(line).run().succeeds();
        site.secmpi("attach").run().succeeds().prints("100000\n");
    }
    site.assert_given_up();
}

#[test]
fn a_job_that_ends_while_a_watcher_comes_is_no_failure_of_attestation() {
    let site = Site::standing();
    site.lab.sandbox.write("owners", site.secmpi("attest key").run().stdout);
    let serve = "attest serve --policy unattested.toml --owners owners --state state --listen 127.0.0.1:0";
    let mut service = site.secmpi(serve).start();
    let address = service.await_line("--attest ").split_once("--attest ").unwrap().1.to_owned();
    let service_process = site.find(DESK, &["secmpi"]);
    let mut run = site.script(&format!("--attest {address}"), "echo started; sleep 1000").start();
    run.await_line("started");

    // This holds the watcher between reaching the nodes and attesting them.
    site.lab.signal(DESK, "STOP", service_process.clone());
    let mut attach = site.secmpi("attach").start();
    let drivers_seen = || site.secmpi("logs --agents").run().stdout.matches("role=Driver").count();
    assert!(eventually(PATIENCE, || drivers_seen() == 2));
    site.secmpi("stop --force").run().succeeds();
    site.lab.signal(DESK, "CONT", service_process);

    attach.finish().fails().says("another secmpi command has ended job").lacks("failed to attest");
    run.finish().fails();
    site.assert_given_up();
}

#[test]
fn no_result_is_accepted_from_a_node_that_the_service_no_longer_admits() {
    let sandbox = Sandbox::new();
    let policy = fs::read_to_string(sandbox.installed("share/secmpi/policies/simulated.toml")).unwrap();
    sandbox.write("policy.toml", &policy);
    sandbox.write("owners", sandbox.secmpi("attest key").run().stdout);
    let mut service =
        sandbox.secmpi("attest serve --policy policy.toml --owners owners --state state --listen 127.0.0.1:0").start();
    let address = service.await_line("--attest ").split_once("--attest ").unwrap().1.to_owned();
    let logged = |event: &str| {
        fs::read_to_string(sandbox.path("state/audit.log")).unwrap().matches(&format!(r#""event":"{event}""#)).count()
    };
    let reload = |text: &str| {
        let before = logged("configured");
        sandbox.write("policy.toml", text);
        service.signal(Signal::HUP);
        assert!(eventually(PATIENCE, || logged("configured") > before));
    };

    let mut run = sandbox.secmpi(&format!("run --local 2 --attest {address} --detach --stage-out out sh -c"));
    let started = run.arg("echo secret; touch out").run();
    let id = started.succeeds().stdout.trim();
    assert!(eventually(PATIENCE, || sandbox.secmpi("status").run().stdout.contains("ended with status 0")));
    reload(&policy.replacen("pcrs.4 = \"0", "pcrs.4 = \"1", 1));
    for command in [format!("fetch {id} out"), "attach".into(), "stop".into()] {
        sandbox.secmpi(&command).run().fails().says("failed to attest again").lacks("secret");
        assert!(!sandbox.path("out").exists());
    }
    assert_eq!([logged("admitted"), logged("refused")], [2, 6]);

    reload(&policy);
    sandbox.secmpi("attach").run().succeeds().prints("secret");
    assert!(sandbox.path("out").exists() && logged("admitted") == 4);
    drop(service);
    sandbox.assert_nothing_left();
}
