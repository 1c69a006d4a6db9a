//! TDX quotes and Intel's collateral. Their parsers are private to their crate.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| secmpi_attest::synthetic::fuzzing::tdx(bytes));
