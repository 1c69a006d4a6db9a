//! An owner cannot sign a receipt into saying more than its evidence does. This needs the tree that `make` builds.

use std::fs;

use secmpi_tests::{Run, Sandbox};
use secmpi_wire::{Assurance, PublicKey, SignedRoster, SigningKey};
use serde_json::{Value, json};

fn receipt(sandbox: &Sandbox) -> Value {
    sandbox.secmpi("run --local 2 --receipt receipt.json true").run().succeeds();
    serde_json::from_slice(&fs::read(sandbox.path("receipt.json")).unwrap()).unwrap()
}

fn owner_key(sandbox: &Sandbox) -> SigningKey {
    let text = fs::read_to_string(sandbox.home().join(".config/secmpi/owner.key")).unwrap();
    let seed: PublicKey = text.split_whitespace().last().unwrap().parse().unwrap();
    SigningKey::from_seed(&seed.0).unwrap()
}

/// Signs as docs/reference/receipts.md says.
fn signed(mut receipt: Value, key: &SigningKey) -> String {
    receipt.as_object_mut().unwrap().remove("signature");
    receipt.sort_all_objects();
    receipt["signature"] = json!(key.sign("receipt", receipt.to_string().as_bytes()));
    receipt.to_string()
}

fn claim_confidential(receipt: &mut Value, key: &SigningKey) {
    let signed: SignedRoster = serde_json::from_value(receipt["roster"].take()).unwrap();
    let mut roster = signed.verify(&key.public()).unwrap();
    for (index, node) in roster.nodes.iter_mut().enumerate() {
        node.level = Assurance::Confidential;
        receipt["nodes"][index]["level"] = json!("confidential");
    }
    receipt["level"] = json!("confidential");
    receipt["roster"] = json!(roster.sign(key).unwrap());
}

#[test]
fn a_well_signed_receipt_with_false_claims_is_refused() {
    let sandbox = Sandbox::new();
    let (true_receipt, other_job, key) = (receipt(&sandbox), receipt(&sandbox), owner_key(&sandbox));
    let verify = |change: &dyn Fn(&mut Value)| {
        let mut receipt = true_receipt.clone();
        change(&mut receipt);
        sandbox.write("false.json", signed(receipt, &key));
        sandbox.secmpi("receipt verify false.json").run()
    };
    let borrow = |pointer| {
        verify(&|receipt| *receipt.pointer_mut(pointer).unwrap() = other_job.pointer(pointer).unwrap().clone())
    };

    verify(&|_| {}).succeeds().prints("appraised by the current rules").lacks("secmpi exec");
    verify(&|receipt| receipt["exec_commands"] = json!(2)).succeeds().prints("ran 2 commands inside the job");
    verify(&|receipt| receipt["version"] = json!(1)).fails().says("secmpi 0.1.0 did not write it");
    verify(&|receipt| receipt["level"] = json!("confidential")).fails().says("its weakest node is simulated");
    verify(&|receipt| claim_confidential(receipt, &key)).fails().says("the evidence gives level simulated");
    borrow("/policy").fails().says("stated digest");
    borrow("/roster").fails().says("roster is of another job");
    borrow("/nodes").fails().says("not those of its roster");
    borrow("/nodes/1/attestation").fails().says("node1: the evidence is of another job");
}
