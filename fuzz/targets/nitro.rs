//! NitroTPM's documents. Their parser is private to its crate.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| secmpi_attest::synthetic::fuzzing::nitro(bytes));
