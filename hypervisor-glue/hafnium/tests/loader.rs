//! The loader under QEMU with swtpm. Our test payload stands in for Hafnium, or runs as the real Hafnium's primary.

mod common;

use common::{images, node, program};
use secmpi_boot::board::{LOADER, LOADER_SIZE};
use secmpi_boot::handover::{self, Handover};
use secmpi_hafnium::{Images, Machine, SignedBundle, pack};
use secmpi_wire::{SigningKey, sha256};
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

/// Boots until the board powers itself off. Gives its console and its attestation key.
fn boot(bundle: &SignedBundle) -> (String, Vec<u8>) {
    let directory = tempfile::Builder::new().prefix(&"long, odd=name ".repeat(8)).tempdir().unwrap();
    let machine = Machine::at(directory.path());
    let key = machine.provision().unwrap();
    machine.boot(&file("SECMPI_TEST_LOADER"), bundle, [2; 6]).unwrap();
    let start = Instant::now();
    while machine.is_running() && !machine.console().contains("Panic: ") && start.elapsed() < Duration::from_secs(120) {
        std::thread::sleep(Duration::from_millis(20));
    }
    machine.stop().unwrap();
    assert!(!machine.console().is_empty(), "{}", machine.stopped());
    (machine.console(), key)
}

fn memory_in(console: &str) -> Vec<u8> {
    hex::decode(console.rsplit_once("read ").unwrap_or_else(|| panic!("{console}")).1.trim()).unwrap()
}

#[test]
#[ignore = "needs the cross-built loader: make test-arm-ci"]
fn each_secondary_gets_a_fresh_key_that_the_tpm_has_quoted() {
    let owner = SigningKey::generate().unwrap();
    let seeds = [0, 1, 1].map(|index| {
        let bundle = bundle_that_reads(node().partitions()[index].handover(), handover::SIZE, &owner);
        let (console, attestation_key) = boot(&bundle);
        let page = memory_in(&console);
        let handover = Handover::parse(&page).unwrap();
        assert_eq!((handover.owner, handover.bundle), (owner.public().0, bundle.digest));
        assert_eq!(handover.attestation_key, attestation_key);
        assert_eq!(handover.keys.as_chunks::<32>().0[index], SigningKey::from_seed(handover.seed).unwrap().public().0);
        let events = [sha256(&handover.owner), bundle.digest, sha256(handover.keys)];
        let register = events.iter().fold([0; 32], |register, event| sha256(&[register, *event].concat()));
        assert!(handover.quote.ends_with(&sha256(&register)));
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
