//! Many nodes and many ranks, each talking to every other. `make test-scale` runs the large jobs, and shows their figures.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use secmpi_tests::{Run, Sandbox};

/// The most that any rank had.
#[derive(Debug)]
struct Figures {
    resident_kib: usize,
    /// What the exchange added to that.
    grown_kib: usize,
    descriptors: usize,
}

fn all_to_all(nodes: usize, ranks: usize) -> Figures {
    let sandbox = Sandbox::unprivileged().with_program("alltoall.c");
    let mut secmpi =
        sandbox.secmpi(&format!("run --local {nodes} -np {ranks} --map-by node --oversubscribe ./alltoall"));
    let start = Instant::now();
    let outcome = secmpi.start().finish_within(Duration::from_secs(600));
    outcome.succeeds().prints(&format!("alltoall ok: {ranks} ranks on {nodes} hosts"));
    println!("nodes={nodes} ranks={ranks} job={:.1?} {}", start.elapsed(), outcome.stdout.lines().next().unwrap());
    sandbox.assert_nothing_left();
    let figure = |key| outcome.stdout.split_whitespace().find_map(|word| word.strip_prefix(key)?.parse().ok()).unwrap();
    Figures {
        resident_kib: figure("resident_kib="),
        grown_kib: figure("grown_kib="),
        descriptors: figure("descriptors="),
    }
}

#[test]
#[ignore = "takes the whole machine; run `make test-scale`"]
fn memory_and_descriptors_grow_no_faster_than_the_peers() {
    let sizes = [(8, 8), (32, 32), (32, 128)].map(|(nodes, ranks)| all_to_all(nodes, ranks));
    for pair in sizes.windows(2) {
        assert!(pair[1].resident_kib <= 4 * pair[0].resident_kib, "{sizes:?}");
        assert!(pair[1].descriptors <= 4 * pair[0].descriptors, "{sizes:?}");
    }
    // This counts the pages of code that a rank first runs, of which an unoptimised build has more.
    let kib_for_each_peer = if cfg!(debug_assertions) { 28 } else { 24 };
    assert!(sizes[2].grown_kib <= 127 * kib_for_each_peer, "{sizes:?}");
}

/// The handshakes between ranks that a capture shows. Each is known by the random bytes of its ClientHello.
fn handshakes_in(capture: &[u8]) -> usize {
    let mut seen = HashSet::new();
    for start in 0..capture.len() {
        let [22, 3, 1, high, low, 1, 0, _, _, 3, 3, hello @ ..] = &capture[start..] else { continue };
        let hello = &hello[..hello.len().min(u16::from_be_bytes([*high, *low]).into())];
        if hello.windows(9).any(|text| text == b"sectcp/1+") {
            seen.insert(&hello[..32]);
        }
    }
    seen.len()
}

#[test]
fn the_network_sees_one_handshake_for_each_pair_of_ranks() {
    let sandbox = Sandbox::new().with_program("alltoall.c");
    sandbox.secmpi("run --local 6 --capture link.pcap ./alltoall").run().succeeds().prints("alltoall ok: 6 ranks");
    assert_eq!(handshakes_in(&std::fs::read(sandbox.path("link.pcap")).unwrap()), 6 * 5 / 2);
}
