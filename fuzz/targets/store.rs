//! A store's snapshots, index files, directories and locks, truly sealed. Their parsers are private to their crate.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    secmpi_store::fuzzing::store(bytes);
});
