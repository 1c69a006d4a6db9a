//! Whatever sockets a job opens lead to its own nodes, encrypted, and its temporary files vanish with it.

use secmpi_tests::{Lab, Run, Sandbox, assert_secret, markers};

/// What `sockets.c` sends over TCP between two ranks.
const PAYLOAD: usize = 4 << 20;

#[test]
fn plain_mpirun_shows_what_raw_sockets_carry() {
    let lab = Lab::captured(Sandbox::new().with_program("sockets.c"), 2);
    for node in 0..2 {
        lab.admin(node, "echo $(id -g) $(id -g) >/proc/sys/net/ipv4/ping_group_range");
    }
    lab.plain_mpirun("-np 2 ./sockets", "").succeeds().prints("sockets ok: 2 ranks on 2 hosts");
    let ways = ["icmp-address", "icmp-name", "tcp-address", "tcp-name", "udp-address", "udp-name"];
    let found = markers(&lab.into_capture());
    assert!(ways.iter().all(|way| found.contains(&way.to_string())), "{found:?}");
}

#[test]
fn raw_tcp_udp_and_icmp_work_and_are_secret() {
    for sandbox in [Sandbox::new(), Sandbox::unprivileged()] {
        let sandbox = sandbox.with_program("sockets.c");
        // With three nodes, one pair is without the first.
        let outcome = sandbox.secmpi("run --local 3 --capture link.pcap ./sockets").run();
        outcome.succeeds().prints("sockets ok: 3 ranks on 3 hosts").lacks("slow path");
        assert_secret(&std::fs::read(sandbox.path("link.pcap")).unwrap(), PAYLOAD);
    }
}

/// Only a connection through the first node should need a second copy of each packet.
#[test]
fn both_ends_of_a_direct_connection_get_its_socket() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.secmpi("shell --local 2 -c").arg("ping -qc 1 node1 && echo answered && read _").start();
    job.await_line("answered");
    let logs = sandbox.secmpi("logs --agents").run();
    logs.succeeds().lacks("is_direct=false").check(logs.stdout.matches("is_direct=true").count() == 2, "both ends");
    job.send("\n").finish().succeeds();
}

#[test]
fn ping_finds_a_node_by_name() {
    let sandbox = Sandbox::unprivileged();
    sandbox.secmpi("shell --local 2 -c").arg("ping -c 1 node1").run().succeeds().prints("1 received");
}

#[test]
fn temporary_files_and_shared_memory_are_the_jobs_own_and_vanish() {
    let lab = Lab::new(Sandbox::new(), 2);
    lab.admin(1, "touch /dev/shm/the-nodes");
    let body =
        "set -e; touch $(mktemp) /dev/shm/left; test ! -e /dev/shm/the-nodes; stat -f -c %T $TMPDIR /dev/shm | xargs";
    lab.sandbox.script("litter", body);
    let outcome = lab.secmpi("run", "node0:1,node1:1").env_remove("TMPDIR").arg("./litter").run();
    outcome.succeeds().prints("tmpfs tmpfs\ntmpfs tmpfs\n");
    lab.admin(1, "rm /dev/shm/the-nodes");
    lab.assert_nothing_left();
}
