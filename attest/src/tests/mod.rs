//! Tests of whole exchanges. Here is what they share.

mod clouds;
mod hafnium;
mod hardware;
mod hardware_clouds;
mod hardware_defaults;
mod hardware_tdx;
mod isolation;
mod mock;
mod nitro;
mod policy;
mod returning;
mod service;
mod snp;
mod swtpm;
mod tdx;
mod tpm;
mod vendor;

use crate::evidence::{Answer, Evidence};
use crate::synthetic::{Guest, Maker};
use crate::{
    Attester, Check, Error, Policy, Product, Record, Request, Response, Result, Session, Start, Step, Verifier,
};
use isolation::ran_isolated;
use secmpi_wire::{JobId, PublicKey, SigningKey, random};
use std::io::Write;
use std::sync::{Arc, LazyLock};

static MAKER: LazyLock<Maker> = LazyLock::new(|| Maker::new(false));
static OWNER: LazyLock<Arc<SigningKey>> = LazyLock::new(|| Arc::new(SigningKey::generate().unwrap()));
const JOB: JobId = JobId([1; 16]);
const STRANGER: PublicKey = PublicKey([2; 32]);

fn owners() -> [PublicKey; 1] {
    [OWNER.public()]
}

fn session() -> Session {
    Session { job: JOB, owner: OWNER.public(), node: PublicKey(random()), exporter: random() }
}

fn guest() -> Guest {
    MAKER.guest(Product::Genoa, &owners())
}

/// The synthetic maker's policy, with more keys in its `[snp]` table or more tables.
fn snp_policy(more: &str) -> Policy {
    Policy::parse(&(MAKER.policy() + more)).unwrap()
}

fn verifier(policy: Policy) -> Verifier {
    Verifier::embedded(policy, OWNER.clone(), JOB).unwrap()
}

/// Runs the exchange for one node, with every message encoded as on the wire.
fn exchange(
    verifier: &Verifier,
    (name, session, start): (&str, &Session, Start),
    mut node: impl FnMut(&Request) -> Response,
) -> Result<Record> {
    let mut request = verifier.begin(name, session, start)?;
    loop {
        let response = node(&Request::from_bytes(&request.to_bytes())?);
        match verifier.advance(name, &Response::from_bytes(&response.to_bytes())?)? {
            Step::Ask(next) => request = next,
            Step::Admitted(record) => return Ok(*record),
        }
    }
}

fn attest(policy: Policy, attester: &Attester) -> Result<Record> {
    attest_altered(policy, attester, |_| {})
}

fn attest_altered(policy: Policy, attester: &Attester, alter: impl Fn(&mut Evidence)) -> Result<Record> {
    let session = session();
    exchange(&verifier(policy), ("a", &session, Start::AtBoot), |request| {
        let mut response = attester.answer(&session, request);
        if let Answer::Evidence(evidence) = &mut response.0 {
            alter(evidence);
        }
        response
    })
}

#[track_caller]
fn refused<T>(outcome: Result<T>, check: Check, words: &str) {
    match outcome {
        Err(Error::Refused(refusal)) => {
            assert!(refusal.check == check && refusal.to_string().contains(words), "{refusal}")
        }
        Err(error) => panic!("not a refusal: {error}"),
        Ok(_) => panic!("the {check} check let it pass"),
    }
}

#[track_caller]
fn fails<T>(outcome: Result<T>, words: &str) {
    let message = outcome.err().expect("an error").to_string();
    assert!(message.contains(words), "{message}");
}

/// Says that the calling test will not run. Under `SECMPI_TEST_ALL=1` that is a failure.
fn skip<T>(reason: &str) -> Option<T> {
    assert!(std::env::var_os("SECMPI_TEST_ALL").is_none(), "this test cannot run: {reason}");
    let test = std::thread::current().name().map(String::from).unwrap_or_default();
    let _ = std::io::stderr().write_all(format!("SKIPPED {test}: {reason}\n").as_bytes());
    None
}
