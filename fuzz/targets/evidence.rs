//! SNP reports, certificates, revocation lists, quotes and event logs. Their parsers are private to their crate.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| secmpi_attest::fuzzing::parse_evidence(bytes));
