//! Many nodes and many ranks, each talking to every other. `make test-scale` runs these, and shows their figures.

use std::time::{Duration, Instant};

use secmpi_tests::{Run, Sandbox};

/// Returns the most memory, in KiB, and the most descriptors that any rank had.
fn all_to_all(nodes: usize, ranks: usize) -> (usize, usize) {
    let sandbox = Sandbox::unprivileged().with_program("alltoall.c");
    let mut secmpi =
        sandbox.secmpi(&format!("run --local {nodes} -np {ranks} --map-by node --oversubscribe ./alltoall"));
    let start = Instant::now();
    let outcome = secmpi.start().finish_within(Duration::from_secs(600));
    outcome.succeeds().prints(&format!("alltoall ok: {ranks} ranks on {nodes} hosts"));
    println!("nodes={nodes} ranks={ranks} job={:.1?} {}", start.elapsed(), outcome.stdout.lines().next().unwrap());
    sandbox.assert_nothing_left();
    let figure = |key| outcome.stdout.split_whitespace().find_map(|word| word.strip_prefix(key)?.parse().ok()).unwrap();
    (figure("resident_kib="), figure("descriptors="))
}

#[test]
#[ignore = "takes the whole machine; run `make test-scale`"]
fn memory_and_descriptors_grow_no_faster_than_the_peers() {
    let sizes = [(8, 8), (32, 32), (32, 128)].map(|(nodes, ranks)| all_to_all(nodes, ranks));
    for pair in sizes.windows(2) {
        assert!(pair[1].0 <= 4 * pair[0].0 && pair[1].1 <= 4 * pair[0].1, "{sizes:?}");
    }
}
