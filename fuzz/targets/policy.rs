//! Policies. One that is accepted must mean the same once it has been written into a receipt.
#![no_main]

use secmpi_attest::Policy;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(policy) = Policy::parse(text) else { return };
    let written = policy.to_toml();
    let again = Policy::parse(&written).unwrap();
    assert_eq!((again.minimum(), again.to_toml()), (policy.minimum(), written));
});
