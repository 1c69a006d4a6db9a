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
    let strict = sandbox.installed("share/secmpi/policies/confidential.toml");
    verify(&format!("receipt.json --policy {}", strict.display())).fails().says("node0");

    for (field, value, cause) in [
        ("exit_status", json!(0), "changed after it was signed"),
        ("level", json!("confidential"), "changed after it was signed"),
        ("approved", json!(true), "changed after it was signed"),
        ("version", json!(2), "upgrade secmpi"),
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
fn control_characters_in_a_message_do_not_reach_the_terminal() {
    let sandbox = Sandbox::new();
    sandbox.secmpi("receipt verify").arg("\x1b[2Jabsent").run().fails().says("\u{fffd}[2Jabsent").lacks("\x1b");
}
