//! S3's lists and errors. Their parsers are private to their crate.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| secmpi_store::fuzzing::s3(bytes));
