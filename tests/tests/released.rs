//! Files that a release wrote still open, whole. Those in `tests/released/` are never edited: a new format adds its own.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::Command;

use secmpi_tests::{Run, Sandbox, repository};

const OWNER: &str = "8979a8ef0cbacccfd95cde9e4d4578eb68fd0a195ead19829259526b185eb2b3";
const OWNER_OF_0_2_0: &str = "b43d327ba2c7e81240d2b916768001906df68db4e97b19467bb579485376beb2";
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
    verified.prints("appraised by the rules of secmpi 0.1.0, since the receipt has format 1");
    verified.prints("also appraised against policy.toml, by the current rules");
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

/// Runs `secmpi` in an empty network namespace, so that the addresses in a sample lead nowhere.
fn without_network(sandbox: &Sandbox, words: &str) -> Command {
    let mut command = sandbox.command("unshare");
    command.words("--map-current-user --net secmpi").words(words);
    command
}

#[test]
fn a_receipt_of_0_2_0() {
    let sandbox = files_of("0.2.0");
    let verified = sandbox.secmpi(&format!("receipt verify receipt.json --owner {OWNER_OF_0_2_0} --files .")).run();
    verified.succeeds().prints("appraised by the current rules").lacks("secmpi exec");
    // What 0.2.0 itself printed.
    for line in [
        "ran from 2026-12-31T23:20:40Z to 2026-12-31T23:20:41Z, and ended with status 0",
        "level simulated, suite AEGIS-128X2, 128 bytes encrypted",
        "3 files staged in, 1 staged out",
        "program ./app, sha256 b78a1c5de8c114ec697f864e34c677822dffb98daba60171898a99f7afca780f",
        "isolation private network, 6.9 KiB on the private network",
        "allowed: 127.0.0.1:5432",
        "shared: /tmp/data",
        "node1: simulated, simulated: a software TPM, image \"local node\"",
    ] {
        verified.prints(line);
    }
}

#[test]
fn a_job_record_of_0_2_0() {
    let sandbox = files_of("0.2.0");
    let secmpi = |words| without_network(&sandbox, words).env("SECMPI_HOME", sandbox.path("")).run();
    secmpi("status").succeeds().prints("724b3687  2026-12-31T23:20:42Z  1 node  unattested");
    secmpi("stop --force").succeeds();
    secmpi("status").says("there is no job");
}

#[test]
fn a_cloud_cluster_of_0_2_0() {
    const ID: &str = "secmpi8c6fb3d9963c";
    let sandbox = files_of("0.2.0");
    sandbox.secmpi("policy check cloud-cluster/policy.toml").run().succeeds().prints("measured");
    without_network(&sandbox, "run --cluster cloud-cluster true").run().fails().says("192.0.2.10:7420");

    // The stand-in for the cloud keeps each thing as a file. These are what `cloud up` made.
    let things =
        ["images.ID", "firewall-rules.ID-owner", "firewall-rules.ID-peers", "instances.ID-0", "instances.ID-1"];
    for thing in things {
        sandbox.write(&format!("cloud/{}", thing.replace("ID", ID)), "");
    }
    let gcloud = sandbox.write("tools/gcloud", fs::read(repository("tests/cloud/stand-in")).unwrap());
    fs::set_permissions(gcloud, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{}:/usr/bin:/bin", sandbox.path("tools").display(), sandbox.installed("bin").display());
    let mut down = without_network(&sandbox, "cloud down --cluster cloud-cluster");
    down.env("PATH", path).env("ADDRESSES", "").run().succeeds().says("--project my-project").says("us-central1-a");
    assert_eq!(fs::read_dir(sandbox.path("cloud")).unwrap().count(), 0);
    assert!(!sandbox.path("cloud-cluster/cloud.json").exists());
}
