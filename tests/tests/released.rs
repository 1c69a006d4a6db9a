//! Files that a release wrote still open, whole. Those in `tests/released/` are never edited: a new format adds its own.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use secmpi_tests::{Run, Sandbox, repository};

const OWNER: &str = "8979a8ef0cbacccfd95cde9e4d4578eb68fd0a195ead19829259526b185eb2b3";
const SERVICE: &str = "4aa132a8f07b6a5c42b80411814e1645b706ec5bf68ed4ad0bf4767d3bfc7593";

fn files_of(release: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.command("cp").arg("-rT").arg(repository("tests/released").join(release)).arg(".").run().succeeds();
    sandbox
}

#[test]
fn a_receipt_a_policy_and_an_audit_log_of_0_1_0() {
    let sandbox = files_of("0.1.0");
    let verified = sandbox.secmpi(&format!("receipt verify receipt.json --owner {OWNER} --policy policy.toml")).run();
    verified.succeeds().prints("1 file staged in, 1 staged out").prints("node1: simulated");
    sandbox.secmpi(&format!("attest log state --key {SERVICE}")).run().succeeds().prints("entries  5");
}

#[test]
fn an_arm_cluster_of_0_1_0() {
    let sandbox = files_of("0.1.0");
    sandbox.secmpi("vm list --cluster arm-cluster").run().succeeds().prints("node2/rank: off");
    sandbox.secmpi("policy check arm-cluster/arm/policy.toml").run().succeeds();
    sandbox.secmpi("run --cluster arm-cluster ./app").run().fails().says("start it again with `secmpi vm up`");
    sandbox.secmpi("vm down --cluster arm-cluster").run().succeeds();
    assert!(!sandbox.path("arm-cluster/arm").exists());
}

/// Its supervisor may still run, so a stand-in answers in that release's words.
#[test]
fn a_vm_cluster_of_0_1_0() {
    let sandbox = Sandbox::new();
    let node = r#"[{"name":"node0","agent":"127.0.0.1:1","address":"10.77.0.1","state":"stopped","cause":"it hung"}]"#;
    for file in ["cluster.toml", "policy.toml", "guests/policy.toml", "guests/spec.json"] {
        sandbox.write(&format!("c/{file}"), "");
    }
    let control = UnixListener::bind(sandbox.path("c/guests/control")).unwrap();
    let supervisor = std::thread::spawn(move || {
        control.incoming().flatten().any(|mut client| {
            let request = BufReader::new(&client).lines().next().map(Result::unwrap);
            request.as_ref().inspect(|_| client.write_all(node.as_bytes()).unwrap());
            request.as_deref() == Some("\"Down\"")
        })
    });
    sandbox.secmpi("vm list --cluster c").run().succeeds().prints("10.77.0.1").prints("stopped: it hung");
    sandbox.secmpi("vm down --cluster c").run().succeeds();
    assert!(supervisor.join().unwrap() && fs::read_dir(sandbox.path("c")).unwrap().count() == 0);
}

#[test]
fn a_key_of_0_1_0() {
    let sandbox = Sandbox::new();
    let key = sandbox.write("keys/owner.key", format!("secmpi-secret-key 1 {}\n", "07".repeat(32)));
    fs::set_permissions(key, fs::Permissions::from_mode(0o600)).unwrap();
    let public = sandbox.secmpi("attest key").env("SECMPI_HOME", sandbox.path("keys")).run();
    public.succeeds().prints("ea4a6c63e29c520abef5507b132ec5f9954776aebebe7b92421eea691446d22c");
}

/// Its agents speak another protocol, so they must not be taken for gone.
#[test]
fn a_job_record_of_0_1_0() {
    let sandbox = files_of("0.1.0");
    let secmpi = |words| sandbox.secmpi(words).env("SECMPI_HOME", sandbox.path("")).run();
    secmpi("attach 203cf60d").fails().says("an older secmpi started the job");
    secmpi("status").succeeds().prints("203cf60d  2026-12-30T00:23:07Z  1 node  unattested");
    secmpi("stop --force").succeeds();
    secmpi("status").says("there is no job");
}
