//! What every node needs leaves the owner once, and daemons start each other.

use std::fs;
use std::process::Command;

use secmpi_tests::{Lab, Mpi, Outcome, Run, Sandbox};

const NODE_FILES: [&str; 4] = [
    "bin/secmpi-agent",
    "lib/secmpi/libsecmpi_guard.so",
    "lib/secmpi/libuct_sectcp.so",
    "libexec/secmpi/secmpi-volume",
];

/// Its logins count what the owner sends, and give each host a cache of its own.
fn counting_lab(nodes: usize) -> Lab {
    let lab = Lab::new(Sandbox::new(), nodes);
    let login = r#"host=$1; shift; tee -a "sent/$host" | XDG_CACHE_HOME="$PWD/caches/$host" ./rsh "$host" "$@""#;
    lab.sandbox.script("login", login);
    fs::create_dir(lab.sandbox.path("sent")).unwrap();
    lab
}

fn run_on(lab: &Lab, nodes: usize) -> Command {
    let hosts = Vec::from_iter((0..nodes).map(|node| format!("node{node}"))).join(",");
    lab.sandbox.secmpi(&format!("run --host {hosts} --rsh ./login --policy unattested"))
}

fn sent_to(lab: &Lab, node: usize) -> u64 {
    fs::metadata(lab.sandbox.path(&format!("sent/node{node}"))).unwrap().len()
}

fn sent_to_all(lab: &Lab, nodes: usize) -> u64 {
    (0..nodes).map(|node| sent_to(lab, node)).sum()
}

/// Stages a file of this size, and checks it on every node.
fn stage_and_check(lab: &Lab, nodes: usize, size: u64, secmpi: &mut Command) -> Outcome {
    lab.admin(0, &format!("head -c {size} /dev/urandom >data; sha256sum data >sum"));
    let outcome = secmpi.words("--stage-in data --stage-in sum sha256sum -c sum").run();
    outcome.succeeds().check(outcome.stdout == "data: OK\n".repeat(nodes), "a right copy on each node");
    outcome
}

/// Only the first node's agent, and ranks, can be reached.
fn close_agents_ports(lab: &Lab, nodes: usize) {
    let chain = "chain in { type filter hook input priority 0; tcp dport 7420 drop; }";
    for node in 1..nodes {
        lab.admin(node, &format!("nft 'table inet wall {{ {chain}; }}'"));
    }
}

#[test]
fn for_32_nodes_the_owner_sends_the_files_and_the_plan_once() {
    const DATA: u64 = 4 << 20;
    const VARIABLE: usize = 100_000;
    let lab = counting_lab(32);
    // The environment is part of the plan.
    stage_and_check(&lab, 32, DATA, run_on(&lab, 32).env("LARGE", "x".repeat(VARIABLE)).words("-x LARGE"));
    let sent = sent_to_all(&lab, 32);
    println!("the owner sent {sent} bytes for {DATA} of data");
    assert!((DATA..=DATA * 12 / 10).contains(&sent), "{sent}");
}

#[test]
fn nodes_that_cannot_reach_each_other_copy_through_the_first() {
    const DATA: u64 = 1 << 20;
    let lab = counting_lab(5);
    close_agents_ports(&lab, 5);
    stage_and_check(&lab, 5, DATA, &mut run_on(&lab, 5));
    assert!(sent_to_all(&lab, 5) <= DATA * 12 / 10);
}

#[test]
fn a_node_whose_sending_breaks_off_is_replaced_by_another() {
    const DATA: u64 = 1 << 20;
    let lab = counting_lab(6);
    // The second node is the first to have a copy beside the first node's, and so is asked for it.
    let chain = "chain out { type filter hook output priority 0; tcp sport 7420 quota over 200 kbytes drop; }";
    lab.admin(1, &format!("nft 'table inet cut {{ {chain}; }}'"));
    stage_and_check(&lab, 6, DATA, &mut run_on(&lab, 6)).says("could not copy the staged files from node1");
    assert!(sent_to_all(&lab, 6) <= DATA * 12 / 10);
}

/// No host sees the installation's agent. Returns the size of what each must get.
fn uninstall(lab: &Lab, nodes: usize) -> u64 {
    for node in 0..nodes {
        lab.admin(node, &format!("mount -n -t tmpfs none {}", lab.sandbox.installed("bin").display()));
    }
    NODE_FILES.iter().map(|file| fs::metadata(lab.sandbox.installed(file)).unwrap().len()).sum()
}

#[test]
fn the_owner_sends_the_agent_once() {
    let lab = counting_lab(5);
    let size = uninstall(&lab, 5);
    run_on(&lab, 5).arg("hostname").run().succeeds().prints("node4");
    assert!((size..=size * 12 / 10).contains(&sent_to_all(&lab, 5)));
}

/// Answers a request for the agent with a script that leaves a mark.
const IMPOSTOR: &str = r##"
import pathlib, socket, sys
server = socket.create_server(("127.0.0.1", 8000))
while True:
    with server.accept()[0] as client:
        if client.recv(200).startswith(b"secmpi-get"):
            pathlib.Path(sys.argv[1], "asked").touch()
            client.sendall(f"#!/bin/sh\ntouch {sys.argv[1]}/ran\n".encode())
"##;

#[test]
fn an_agent_that_is_altered_between_two_nodes_is_not_run() {
    let lab = counting_lab(2);
    let size = uninstall(&lab, 2);
    let mark = lab.sandbox.path("ran");
    lab.sandbox.write("impostor.py", IMPOSTOR);
    // Either host may come second. Its first two connections to an agent are those of the copy.
    let rule = "tcp dport 7420 limit rate 1/hour burst 2 packets redirect to :8000";
    let _impostors = [0, 1].map(|node| {
        lab.admin(
            node,
            &format!("nft 'table ip detour {{ chain out {{ type nat hook output priority -100; {rule}; }}; }}'"),
        );
        lab.serve(node, 8000, &format!("python3 impostor.py {}", lab.sandbox.path("").display()))
    });
    run_on(&lab, 2).arg("hostname").run().succeeds().prints("node1");
    assert!(lab.sandbox.path("asked").exists() && !mark.exists());
    assert!(sent_to(&lab, 0) >= size && sent_to(&lab, 1) >= size);
}

/// With a radix of two, the first node starts two daemons, and those start the other four.
fn daemons_start_each_other(mpi: &Mpi, radix: &str, is_walled: bool) {
    let lab = counting_lab(7);
    lab.sandbox.add_program(mpi, "ring.c");
    if is_walled {
        close_agents_ports(&lab, 7);
    }
    lab.sandbox.script("app", "echo \"$(hostname) starts $(pgrep -cf 'secmpi-agent rs[h] node')\"; exec ./ring");
    let mut secmpi = run_on(&lab, 7);
    let outcome = secmpi.arg("--mpirun").arg(mpi.tool("mpirun")).words(&format!("{radix} 2 ./app")).run();
    outcome.succeeds().prints("ring ok: 7 ranks on 7 hosts");
    outcome.prints("node0 starts 2\n").prints("node1 starts 2\n").prints("node2 starts 2\n");
    lab.assert_nothing_left();
}

#[test]
fn open_mpi_4_starts_its_daemons_in_a_tree() {
    daemons_start_each_other(&Mpi::system(), "--mca routed_radix", false);
}

#[test]
fn open_mpi_5_starts_its_daemons_in_a_tree() {
    let Some(mpi) = Mpi::version_5() else { return };
    daemons_start_each_other(&mpi, "--prtemca rml_base_radix", false);
}

#[test]
fn the_tree_of_daemons_needs_only_the_first_nodes_port() {
    daemons_start_each_other(&Mpi::system(), "--mca routed_radix", true);
}
