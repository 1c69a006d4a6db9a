//! The loader under QEMU with swtpm. Our test payload stands in for Hafnium, or runs as the real Hafnium's primary.

mod common;

use common::{images, node, program};
use secmpi_attest::{HafniumAttester, HafniumBoot, Policy, Session, Start, Step, Verifier};
use secmpi_boot::board::{LOADER, LOADER_SIZE};
use secmpi_boot::handover::{self, Handover};
use secmpi_hafnium::{Board, Images, Machine, SignedBundle, pack};
use secmpi_wire::{Assurance, JobId, PublicKey, SigningKey};
use std::sync::Arc;
use std::time::{Duration, Instant};

fn file(variable: &str) -> Vec<u8> {
    std::fs::read(std::env::var(variable).unwrap_or_else(|_| panic!("set {variable}"))).unwrap()
}

fn reader_of(address: u64, length: usize) -> Vec<u8> {
    let mut payload = file("SECMPI_TEST_PAYLOAD");
    payload[8..24].copy_from_slice([address, length as u64].map(u64::to_le_bytes).as_flattened());
    payload
}

fn bundle_that_reads(address: u64, length: usize, owner: &SigningKey) -> SignedBundle {
    pack(&node(), Images { hafnium: &reader_of(address, length), ..images(&program(1)) }, owner).unwrap()
}

/// Boots a new board. Gives its console and its attestation key.
fn boot(bundle: &SignedBundle) -> (String, Vec<u8>) {
    let directory = tempfile::Builder::new().prefix(&"long, odd=name ".repeat(8)).tempdir().unwrap();
    let key = Machine::provision(directory.path()).unwrap();
    (run(directory.path(), bundle), key)
}

/// Runs a board until it powers itself off, and gives its console.
fn run(directory: &std::path::Path, bundle: &SignedBundle) -> String {
    Machine::install(directory, &file("SECMPI_TEST_LOADER"), bundle).unwrap();
    let mut machine = Machine::boot(directory, &Board::new(&node(), None).unwrap(), [2; 6]).unwrap();
    let start = Instant::now();
    while machine.check().is_ok() && start.elapsed() < Duration::from_secs(120) {
        std::thread::sleep(Duration::from_millis(20));
    }
    assert!(!machine.console().is_empty(), "{:?}", machine.check());
    machine.console()
}

/// Appraises a VM's evidence under a policy for `attestation_key` and `bundle`.
fn appraise(page: &Handover, owner: &Arc<SigningKey>, attestation_key: &[u8], bundle: [u8; 32]) -> Step {
    let mut policy = Policy::builtin(Assurance::Simulated);
    policy.trust_simulated_arm_node(attestation_key);
    policy.trust_arm_bundle(bundle);
    let &Handover { seed, keys, attestation_key, quote, signature, bundle, .. } = page;
    let boot = HafniumBoot { owner: PublicKey(page.owner), bundle, keys, attestation_key, quote, signature };
    let attester = HafniumAttester::new(SigningKey::from_seed(seed).unwrap(), boot);
    let session = Session { job: JobId::random(), owner: owner.public(), node: PublicKey([1; 32]), exporter: [2; 32] };
    let verifier = Verifier::embedded(policy, owner.clone(), session.job).unwrap();
    let request = verifier.begin("vm", &session, Start::AtBoot).unwrap();
    verifier.advance("vm", &attester.answer(&session, &request)).unwrap()
}

fn memory_in(console: &str) -> Vec<u8> {
    hex::decode(console.rsplit_once("read ").unwrap_or_else(|| panic!("{console}")).1.trim()).unwrap()
}

#[test]
#[ignore = "needs the cross-built loader: make test-arm-ci"]
fn each_secondary_gets_a_fresh_key_that_the_tpm_has_quoted() {
    let owner = Arc::new(SigningKey::generate().unwrap());
    let seeds = [0, 1, 1].map(|index| {
        let bundle = bundle_that_reads(node().partitions()[index].handover(), handover::SIZE, &owner);
        let (console, attestation_key) = boot(&bundle);
        let page = memory_in(&console);
        let handover = Handover::parse(&page).unwrap();
        assert_eq!(handover.keys.as_chunks::<32>().0[index], SigningKey::from_seed(handover.seed).unwrap().public().0);
        let Step::Admitted(record) = appraise(&handover, &owner, &attestation_key, bundle.digest) else { panic!() };
        assert_eq!(record.assurance(), Assurance::Simulated);
        *handover.seed
    });
    assert!(seeds[0] != seeds[1] && seeds[1] != seeds[2]);
}

#[test]
#[ignore = "needs the cross-built loader: make test-arm-ci"]
fn the_loaders_stack_is_wiped() {
    let used = 64 << 10;
    let bundle = bundle_that_reads(LOADER + LOADER_SIZE - used as u64, used, &SigningKey::generate().unwrap());
    assert!(memory_in(&boot(&bundle).0) == vec![0; used]);
}

#[test]
#[ignore = "needs the cross-built loader: make test-arm-ci"]
fn an_altered_image_or_another_signer_is_refused() {
    let signed = || bundle_that_reads(LOADER, 1, &SigningKey::generate().unwrap());
    let (mut altered, mut foreign) = (signed(), signed());
    let kernel = altered.bytes.windows(8).position(|text| text == b"primary!").unwrap();
    altered.bytes[kernel] ^= 1;
    foreign.bytes = signed().bytes;
    for bundle in [altered, foreign] {
        assert_eq!(
            boot(&bundle).0,
            "secmpi-loader: refused: the bundle is altered, or not signed by this node's owner\n"
        );
    }
}

#[test]
#[ignore = "needs the cross-built loader: make test-arm-ci"]
fn the_tpm_still_quotes_after_many_losses_of_power() {
    let (directory, bundle) =
        (tempfile::tempdir().unwrap(), bundle_that_reads(LOADER, 1, &SigningKey::generate().unwrap()));
    Machine::provision(directory.path()).unwrap();
    for _ in 0..5 {
        let console = run(directory.path(), &bundle);
        assert!(console.contains("verified and measured"), "{console}");
    }
}

#[test]
#[ignore = "needs Hafnium: make test-arm"]
fn under_hafnium_the_primary_faults_when_it_reads_a_secondarys_key() {
    let (hafnium, program, owner) = (file("HAFNIUM_IMAGE"), program(1), SigningKey::generate().unwrap());
    let console_after_reading = |address| {
        let images = Images { hafnium: &hafnium, primary_kernel: &reader_of(address, 8), ..images(&program) };
        boot(&pack(&node(), images, &owner).unwrap()).0
    };
    assert_eq!(memory_in(&console_after_reading(secmpi_boot::board::BUNDLE)), b"secmpiAB");
    for vm in node().partitions() {
        let console = console_after_reading(vm.handover());
        assert!(console.contains("Stage-2 page fault") && console.ends_with("fault \n"), "{console}");
        assert!(!console.contains("read "), "{console}");
    }
}
