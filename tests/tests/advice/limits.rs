//! Advice about the ports and the open files that ranks need.

use secmpi_tests::{Lab, Run, Sandbox};

#[test]
fn each_rank_gets_a_port_and_then_a_second() {
    let lab = Lab::new(Sandbox::new(), 2);
    let doctor = |ports: &str| lab.secmpi("doctor", "node0:2,node1:1").args(["--ports", ports]).run();
    doctor("9000").fails().prints("each rank of a node has one port, or two if it makes one-sided calls");
    doctor("9000-9001").succeeds().prints("widen --ports");
    doctor("9000-9003").succeeds().lacks("--ports");
}

#[test]
fn a_firewall_is_opened_for_the_ranks_ports() {
    let lab = Lab::new(Sandbox::new().with_program("alltoall.c"), 2);
    let on_both = |script: &str| (0..2).for_each(|node| drop(lab.admin(node, script)));
    on_both("nft 'table inet wall { chain in { type filter hook input priority 0; tcp dport 9000 reject; }; }'");
    let run =
        |options: &str| lab.secmpi("run", "node0:1,node1:1").words(&format!("--ports 9000 {options} ./alltoall")).run();
    run("-x UCX_SECTCP_TIMEOUT=3s").fails().says("firewalls pass the ranks' port range");
    on_both("nft delete table inet wall");
    run("").succeeds().prints("alltoall ok");
}

#[test]
fn a_rank_may_open_more_files() {
    const RANKS: usize = 13;
    let lab = Lab::new(Sandbox::new().with_program("alltoall.c"), 2);
    let run = |limit: usize| {
        let line = format!("-np 1 prlimit --nofile={limit} ./alltoall : -np {} ./alltoall", RANKS - 1);
        lab.secmpi("run", &format!("node0:1,node1:{}", RANKS - 1)).words(&line).run()
    };
    run(37).fails().says("raise `ulimit -n`");
    run(RANKS + 1024).succeeds().prints("alltoall ok");
}
