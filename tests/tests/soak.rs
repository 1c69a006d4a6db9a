//! A job over a link that loses packets, with keys that change often. `make test-soak` runs it for ten minutes.

use std::time::Duration;

use secmpi_tests::{Lab, PATIENCE, Run, Sandbox};

/// The transport's buffers and UCX's pools may still be touched for the first time after the early report.
const SLACK_KIB: u64 = 6 << 10;
const LOSE_PACKETS: &str = "nft 'add table inet loss; add chain inet loss input { type filter hook input priority 0; }; \
                            add rule inet loss input iifname eth0 numgen random mod 100 0 counter drop'";

#[test]
fn data_stays_right_and_memory_and_descriptors_stay_flat() {
    let seconds = std::env::var("SOAK_SECONDS").map_or(6, |seconds| seconds.parse().unwrap());
    let lab = Lab::new(Sandbox::new().with_program("soak.c"), 2);
    for node in 0..2 {
        lab.admin(node, LOSE_PACKETS);
    }
    let mut job =
        lab.secmpi("run", "node0:1,node1:1").words(&format!("-x UCX_SECTCP_RATCHET=100k ./soak {seconds}")).start();
    let outcome = job.finish_within(Duration::from_secs(seconds) + PATIENCE);
    println!("{outcome}{}", lab.admin(0, "nft list table inet loss").stdout);
    outcome.succeeds().prints("soak ok: 2 ranks on 2 hosts");
    for rank in 0..2 {
        let [early, late] = ["early", "late"].map(|when| {
            let line = outcome.stdout.lines().find_map(|line| line.strip_prefix(&format!("rank {rank} {when}:")));
            line.unwrap().split([' ', ',']).filter_map(|word| word.parse().ok()).collect::<Vec<u64>>()
        });
        outcome.check(late[1] <= early[1] + SLACK_KIB && late[2] == early[2], "flat memory and descriptors");
    }
}
