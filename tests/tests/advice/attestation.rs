//! Advice about policies, keys and the attestation service.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use secmpi_tests::{Job, Lab, Run, Sandbox, advice, advised_command};

#[test]
fn doctor_names_the_policy_for_hosts_without_evidence() {
    let lab = Lab::new(Sandbox::new(), 2);
    let doctor = |options: &str| lab.sandbox.secmpi("doctor --host node0,node1 --rsh ./rsh").words(options).run();
    let refused = doctor("");
    doctor(advice(refused.fails(), "--policy unattested", &['`'])).succeeds();
}

#[test]
fn run_and_policy_init_name_that_policy_too() {
    let lab = Lab::new(Sandbox::new(), 1);
    let secmpi = |verb: &str, more: &str| lab.sandbox.secmpi(&format!("{verb} --host node0 --rsh ./rsh {more}")).run();
    let (run, init) = (secmpi("run", "true"), secmpi("policy init", ""));
    let option = advice(run.fails(), "--policy", &['`']);
    assert_eq!(option, advice(init.fails(), "--policy", &['`']));
    secmpi("run", &format!("{option} true")).succeeds();
}

#[test]
fn a_key_that_others_can_read_is_made_private() {
    let sandbox = Sandbox::new();
    let public = sandbox.secmpi("attest key").run().succeeds().stdout.clone();
    let key = sandbox.home().join(".config/secmpi/owner.key");
    fs::set_permissions(&key, fs::Permissions::from_mode(0o644)).unwrap();
    let refused = sandbox.secmpi("attest key").run();
    sandbox.command("env").words(advice(refused.fails(), "chmod", &['`'])).arg(key).run().succeeds();
    sandbox.secmpi("attest key").run().succeeds().prints(&public);
}

#[test]
fn a_policy_gets_the_version_line_that_it_lacks() {
    let sandbox = Sandbox::new();
    let check = |first_line: &str| {
        sandbox.write("policy.toml", format!("{first_line}\nminimum = 'unattested'"));
        sandbox.secmpi("policy check policy.toml").run()
    };
    for first_line in ["", "version = '1'"] {
        check(advice(check(first_line).fails(), "version = ", &['`'])).succeeds();
    }
}

fn serve(sandbox: &Sandbox, state: &str) -> Job {
    sandbox.secmpi("attest serve --policy unattested --owners owners --listen 127.0.0.1:0 --state").arg(state).start()
}

/// The option with which the service says that it is used.
fn option_for(service: &mut Job) -> String {
    service.await_line("--attest ").split_once("use it with ").unwrap().1.to_owned()
}

#[test]
fn a_service_gets_its_owners_and_a_state_of_its_own() {
    let sandbox = Sandbox::new();
    for owners in ["# Nobody yet.", "ada"] {
        sandbox.write("owners", owners);
        let refused = serve(&sandbox, "state").finish();
        sandbox.write("owners", &sandbox.secmpi(advised_command(refused.fails(), "attest key")).run().stdout);
        option_for(&mut serve(&sandbox, "state"));
    }
    let mut first = serve(&sandbox, "state");
    option_for(&mut first);
    serve(&sandbox, "state").finish().fails().says("give each service its own --state");
    option_for(&mut serve(&sandbox, "second-state"));
}

#[test]
fn a_run_that_a_service_will_not_admit_is_mended_step_by_step() {
    let lab = Lab::new(Sandbox::new(), 1);
    let sandbox = &lab.sandbox;
    sandbox.write("owners", "07".repeat(32));
    let mut service = serve(sandbox, "state");
    let attest = option_for(&mut service);
    let run = |options: &str| sandbox.secmpi(&format!("run --host node0:1 --rsh ./rsh {options} true")).run();
    run("--attest 127.0.0.1:1").fails().says("as `secmpi attest serve` prints it");

    let unlisted = run(&attest);
    let key = advice(unlisted.fails().says("its owners file, and to send it SIGHUP"), "add ", &['\n'])
        .split(' ')
        .nth(1)
        .unwrap();
    sandbox.write("owners", key);
    service.signal(Signal::HUP);
    service.await_line("reloaded");

    run(&attest).fails().says("to accept less, give this run a --policy that does");
    sandbox.write("own.toml", "version = 1\nminimum = 'unattested'\nsnp.allow_smt = false");
    run(&format!("{attest} --policy own.toml")).fails().says("move the rules to the service's policy");
    sandbox.write("own.toml", "version = 1\nminimum = 'unattested'");
    run(&format!("{attest} --policy own.toml")).succeeds();
}
