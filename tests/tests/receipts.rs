//! Signed receipts, and `secmpi receipt verify`.

use std::fs;

use secmpi_tests::{Run, Sandbox};
use serde_json::{Value, json};

/// SHA-256 of "abc", from FIPS 180-2.
const ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

fn receipt(sandbox: &Sandbox) -> Value {
    serde_json::from_slice(&fs::read(sandbox.path("receipt.json")).unwrap()).unwrap()
}

#[test]
fn a_receipt_tells_the_job_and_holds_only_as_it_was_signed() {
    let sandbox = Sandbox::new().with_program("alltoall.c");
    sandbox.write("in", "abc");
    let flags = "--receipt receipt.json --suite aes-256-gcm --stage-in alltoall --stage-in in --stage-out out";
    sandbox
        .secmpi(&format!("shell --local 2 {flags} -c"))
        .arg("mpirun ./alltoall && cp in out && exit 3")
        .run()
        .exits(3);

    let receipt = receipt(&sandbox);
    let stated = ["level", "suite", "exit_status"].map(|field| receipt[field].clone());
    assert_eq!(stated, [json!("simulated"), json!("aes-256-gcm"), json!(3)]);
    assert_eq!(receipt["nodes"][1]["name"], "node1");
    assert_eq!(receipt["staged_in"][1], json!({"path": "in", "size": 3, "sha256": ABC}));
    assert_eq!(receipt["staged_out"], json!([{"path": "out", "size": 3, "sha256": ABC}]));
    assert!(receipt["bytes_encrypted"].as_u64().unwrap() > 0);

    let verify = |flags: &str| sandbox.secmpi(&format!("receipt verify {flags}")).run();
    verify("receipt.json").succeeds().prints("valid").prints("node1: simulated");
    verify("receipt.json --files .").succeeds().prints("the results in . match");
    verify("receipt.json --files ..").fails().says("out: No such file");
    sandbox.write("out", "abd");
    verify("receipt.json --files .").fails().says("out: its contents differ").lacks("valid");
    let strict = sandbox.installed("share/secmpi/policies/confidential.toml");
    verify(&format!("receipt.json --policy {}", strict.display())).fails().says("node0");

    for (field, value, cause) in [
        ("exit_status", json!(0), "changed after it was signed"),
        ("level", json!("confidential"), "changed after it was signed"),
        ("approved", json!(true), "changed after it was signed"),
        ("version", json!(3), "upgrade secmpi"),
    ] {
        let mut altered = receipt.clone();
        altered[field] = value;
        sandbox.write("altered.json", altered.to_string());
        verify("altered.json").fails().says(cause);
    }

    sandbox.write("twice.json", receipt.to_string().replacen(r#""name":"node1""#, r#""name":"x","name":"node1""#, 1));
    verify("twice.json").fails().says("twice");

    let auditor = Sandbox::new();
    auditor.write("receipt.json", receipt.to_string());
    auditor.secmpi("receipt verify receipt.json").run().fails().says("--owner");
    auditor.secmpi("receipt verify receipt.json --owner").arg(receipt["owner"].as_str().unwrap()).run().succeeds();
}

#[test]
fn a_receipt_that_cannot_be_written_is_refused_before_the_job() {
    let outcome = Sandbox::new().secmpi("run --local 1 --receipt absent/receipt.json true").run();
    outcome.fails().says("no directory absent").lacks("admitted");
}

#[test]
fn a_receipt_replaces_no_result_no_earlier_receipt_and_no_other_file() {
    let sandbox = Sandbox::new();
    let run = |flags: &str, script: &str| sandbox.secmpi(&format!("shell --local 1 {flags} -c")).arg(script).run();
    let read = |path: &str| fs::read_to_string(sandbox.path(path)).unwrap();
    let is_beside = |name: &str| {
        let mut names = fs::read_dir(sandbox.path("")).unwrap().map(|entry| entry.unwrap().file_name());
        let beside = names.find(|other| other.to_str().unwrap().starts_with(&format!("{name}."))).unwrap();
        sandbox.secmpi("receipt verify").arg(beside).run().succeeds();
    };

    sandbox.write("receipt.json", "");
    run("--receipt receipt.json", "true").succeeds();
    let first = receipt(&sandbox);
    run("--receipt receipt.json", "exit 4").exits(4).says("the earlier receipt");
    assert_eq!(receipt(&sandbox)["exit_status"], 4);
    let earlier = read(&format!("receipt.json.{:.8}", first["job"].as_str().unwrap()));
    assert_eq!(serde_json::from_str::<Value>(&earlier).unwrap(), first);

    run("--receipt out --stage-out out", "echo result > out").succeeds().says("so this job's receipt is");
    sandbox.write("thesis", "mine");
    std::os::unix::fs::symlink("thesis", sandbox.path("link")).unwrap();
    run("--receipt link", "true").succeeds().says("so this job's receipt is");
    assert_eq!([read("out"), read("thesis")], ["result\n", "mine"]);
    ["out", "link"].into_iter().for_each(is_beside);
    run("--receipt /dev/stdout", "echo first").succeeds().prints("first").prints("signature");
}

#[test]
fn control_characters_in_a_message_do_not_reach_the_terminal() {
    let sandbox = Sandbox::new();
    sandbox.secmpi("receipt verify").arg("\x1b[2Jabsent").run().fails().says("\u{fffd}[2Jabsent").lacks("\x1b");
}
