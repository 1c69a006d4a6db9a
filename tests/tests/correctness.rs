//! MPI programs get the right data across nodes.

use secmpi_tests::{Run, Sandbox};

fn check(nodes: usize, ranks: usize, options: &str) -> String {
    let sandbox = Sandbox::new().with_program("correctness.c");
    let words = format!("run --local {nodes} {options} -np {ranks} --map-by node --oversubscribe ./correctness");
    let outcome = sandbox.secmpi(&words).run();
    outcome.succeeds().prints(&format!("correctness ok: {ranks} ranks on {nodes} hosts")).lacks("WARN");
    outcome.stderr.to_lowercase()
}

#[test]
fn the_default_suite_is_the_fastest_that_the_processors_have() {
    let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let has = |wanted| processors.split_whitespace().any(|flag| flag == wanted);
    let fastest = if has("avx512f") && has("vaes") { "aegis-128x4" } else { "aegis-128x2" };
    assert!(check(2, 2, "").contains(fastest));
}

#[test]
fn two_ranks_with_aegis_128x2() {
    assert!(check(2, 2, "--suite aegis-128x2").contains("aegis-128x2"));
}

#[test]
fn two_ranks_with_aes() {
    assert!(check(2, 2, "--suite aes-256-gcm").contains("aes-256-gcm"));
}

#[test]
fn two_ranks_with_aegis_128x4() {
    assert!(check(2, 2, "--suite aegis-128x4").contains("aegis-128x4"));
}

#[test]
fn two_ranks_with_chacha() {
    assert!(check(2, 2, "--suite chacha20-poly1305").contains("chacha20-poly1305"));
}

#[test]
fn four_ranks_that_mix_shared_memory_and_the_link() {
    check(2, 4, "");
}

#[test]
fn four_ranks_on_four_nodes() {
    check(4, 4, "");
}
