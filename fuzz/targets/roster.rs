//! The roster, with a true signature on whatever bytes the fuzzer chooses.
#![no_main]

use std::collections::HashSet;
use std::sync::LazyLock;

use secmpi_wire::{SignedRoster, SigningKey};

static SERVICE: LazyLock<SigningKey> = LazyLock::new(|| secmpi_fuzz::key(9));

fn check(body: &[u8]) {
    let signed = serde_json::json!({ "body": hex::encode(body), "signature": SERVICE.sign("roster", body) });
    let signed: SignedRoster = serde_json::from_value(signed).unwrap();
    let Ok(roster) = signed.verify(&SERVICE.public()) else { return };
    let keys: HashSet<_> = roster.nodes.iter().map(|node| node.key).collect();
    assert!(!keys.is_empty() && keys.len() == roster.nodes.len());
    assert_eq!(roster.sign(&SERVICE).unwrap().verify(&SERVICE.public()).unwrap(), roster);
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    // Laid over a real roster, even the empty input is a valid one.
    static REAL: LazyLock<Vec<u8>> = LazyLock::new(|| postcard::to_extend(&secmpi_fuzz::roster(), vec![1]).unwrap());
    let mask = bytes.iter().chain(std::iter::repeat(&0));
    check(&REAL.iter().zip(mask).map(|(byte, mask)| byte ^ mask).collect::<Vec<_>>());
});
