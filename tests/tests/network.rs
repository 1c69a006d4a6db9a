//! The networks and limits on which Open MPI's and UCX's users report failures.

use secmpi_tests::{Lab, Run, Sandbox};

const FOUR_RANKS: &str = "alltoall ok: 4 ranks on 2 hosts";

fn lab() -> Lab {
    Lab::new(Sandbox::new().with_program("alltoall.c"), 2)
}

/// Runs a script in both hosts, in which `$N` is 1 or 2.
fn on_both(lab: &Lab, script: &str) {
    (0..2).for_each(|node| drop(lab.admin(node, &format!("N={}; {script}", node + 1))));
}

/// Makes a device that is running, and leads nowhere.
fn dead_end(name: &str, address: &str) -> String {
    format!(
        "ip link add name {name} up type veth peer name {name}-end; ip link set dev {name}-end up
         ip address add {address} dev {name}"
    )
}

fn firewall(ports: &str) -> String {
    let rules = format!("iif lo accept; ct state established accept; tcp dport {{ {ports} }} accept;");
    format!("nft 'table inet wall {{ chain in {{ type filter hook input priority 0; policy drop; {rules} }}; }}'")
}

#[test]
fn every_host_has_the_same_docker0_address() {
    let lab = lab();
    on_both(&lab, &dead_end("docker0", "172.17.0.1/16"));
    lab.secmpi("run", "node0:2,node1:2").arg("./alltoall").run().succeeds().prints(FOUR_RANKS);
}

#[test]
fn a_shared_subnet_that_leads_nowhere_is_passed_over() {
    let lab = lab();
    on_both(&lab, &dead_end("bmc0", "10.1.0.$N/24"));
    // Devices are listed by index, and this one's is the lower.
    lab.secmpi("run", "node0:2,node1:2").arg("./alltoall").run().succeeds().prints(FOUR_RANKS);
}

#[test]
fn ucx_net_devices_is_honoured() {
    let lab = lab();
    on_both(&lab, "ip link add link eth0 name fast0 up type macvlan; ip address add 10.99.0.$N/24 dev fast0");
    lab.sandbox.add_program(&secmpi_tests::Mpi::system(), "stream.c");
    for (device, subnet) in [("fast0", "10.99.0."), ("eth0", "10.77.0.")] {
        let words = format!("-x UCX_NET_DEVICES={device} ./stream 100 stop-{device}");
        let mut job = lab.secmpi("run", "node0:1,node1:1").words(&words).start();
        job.await_line("rank 1 streams");
        let connections = lab.admin(1, "ss -Htnp state established | grep '\"stream\"'").stdout;
        assert!(connections.lines().all(|line| line.matches(subnet).count() == 2), "{device}: {connections}");
        lab.sandbox.write(&format!("stop-{device}"), "");
        job.finish().succeeds();
    }
}

#[test]
fn a_rank_that_cannot_be_reached_is_reached_on_the_network_that_is_then_named() {
    let lab = lab();
    on_both(&lab, &dead_end("bmc0", "10.1.0.$N/24"));
    let run = |device: &str| {
        let words = format!("-x UCX_NET_DEVICES={device} -x UCX_SECTCP_TIMEOUT=5s ./alltoall");
        lab.secmpi("run", "node0:2,node1:2").words(&words).run()
    };
    run("bmc0").fails().says("name the network in UCX_NET_DEVICES");
    run("eth0").succeeds().prints(FOUR_RANKS);
}

/// The mount stands in for an older kernel, which shows a sandbox none of these settings.
#[test]
fn ucx_prints_no_warning_where_the_kernel_hides_somaxconn() {
    let sandbox = Sandbox::new();
    sandbox.script("hidden", "mount -n -t tmpfs none /proc/sys/net/core && exec ucx_info -d");
    let words = "unshare --map-root-user --mount ./hidden";
    sandbox.command("env").words(words).run().succeeds().prints("unable to read somaxconn");
    let outcome = sandbox.secmpi("run --local 1 -np 1").words(words).run();
    outcome.succeeds().prints("Transport: tcp").lacks("somaxconn");
}

#[test]
fn a_firewall_needs_the_agents_port_and_one_port_for_each_rank() {
    let lab = lab();
    on_both(&lab, &firewall("7420, 9000-9001"));
    let mut secmpi = lab.secmpi("run", "node0:2,node1:2");
    secmpi.words("--ports 9000-9001 ./alltoall").run().succeeds().prints(FOUR_RANKS);
}

/// Raw sockets join every pair of nodes, and the ports of all but the first agent are closed.
#[test]
fn the_private_network_needs_no_further_port() {
    let lab = Lab::captured(Sandbox::new().with_program("sockets.c"), 3);
    for (node, ports) in ["7420, 9000", "9000", "9000"].into_iter().enumerate() {
        lab.admin(node, &firewall(ports));
    }
    let outcome = lab.secmpi("run", "node0:1,node1:1,node2:1").words("--ports 9000 ./sockets").run();
    outcome.succeeds().prints("sockets ok: 3 ranks on 3 hosts");
    assert!(!String::from_utf8_lossy(&lab.into_capture()).contains("MARKER"));
}

#[test]
fn nodes_that_are_named_by_their_addresses_reach_each_other_by_them() {
    let lab = Lab::captured(Sandbox::new(), 2);
    lab.sandbox.script("by-address", r#"host=$1; shift; exec ./rsh node$((${host##*.} - 1)) "$@""#);
    let mut secmpi = lab.sandbox.secmpi("run --host 10.77.0.1,10.77.0.2 --rsh ./by-address --policy unattested.toml");
    let pings = "for host in 10.77.0.1 10.77.0.2; do ping -c 1 -p 4d41524b4552 $host || exit; done";
    let outcome = secmpi.args(["sh", "-c", pings]).run();
    outcome.succeeds().check(outcome.stdout.matches("1 received").count() == 4, "an answer to each ping");
    assert!(!String::from_utf8_lossy(&lab.into_capture()).contains("MARKER"));
}

#[test]
fn a_port_range_that_is_too_short_is_named() {
    let lab = lab();
    lab.secmpi("run", "node0:3,node1:3").words("--ports 9000-9001 ./alltoall").run().fails().says("9000-9001");
    lab.assert_nothing_left();
}

#[test]
fn a_firewall_that_blocks_the_ranks_is_reported() {
    let lab = lab();
    on_both(&lab, &firewall("7420"));
    lab.secmpi("run", "node0:1,node1:1")
        .words("-x UCX_SECTCP_TIMEOUT=3s ./alltoall")
        .run()
        .fails()
        .says("node1")
        .says("firewall");
}

#[test]
fn a_tiny_listen_backlog_does_not_fail_simultaneous_connections() {
    let lab = lab();
    on_both(&lab, "cd /proc/sys/net; echo 1 >core/somaxconn; echo 1 >ipv4/tcp_abort_on_overflow");
    lab.secmpi("run", "node0:6,node1:6").arg("./alltoall").run().succeeds().prints("alltoall ok: 12 ranks on 2 hosts");
}

#[test]
fn ranks_may_leave_at_different_times() {
    let outcome = lab().secmpi("run", "node0:2,node1:2").words("--map-by node ./alltoall stagger").run();
    outcome.succeeds().check(outcome.stdout.matches(" left").count() == 4, "every rank to leave");
}

#[test]
fn a_low_soft_limit_on_open_files_is_raised() {
    let lab = lab();
    let mut secmpi = lab.secmpi("run", "node0:6,node1:6");
    let outcome = secmpi.words("prlimit --nofile=24: ./alltoall").run();
    outcome.succeeds().prints("alltoall ok: 12 ranks on 2 hosts");
}

#[test]
fn a_low_hard_limit_on_open_files_is_named() {
    let lab = lab();
    let mut secmpi = lab.secmpi("run", "node0:1,node1:12");
    secmpi.words("-np 1 prlimit --nofile=37 ./alltoall : -np 12 ./alltoall").run().fails().says("ulimit -n");
    lab.assert_nothing_left();
}

#[test]
fn hosts_have_ipv6_only() {
    let lab = lab();
    on_both(&lab, "ip -4 address flush dev eth0; ip address add fd77::$N/64 dev eth0 nodad");
    lab.secmpi("run", "node0:2,node1:2").arg("./alltoall").run().succeeds().prints(FOUR_RANKS);
}

#[test]
fn hosts_that_differ_only_in_domain_stay_apart() {
    let lab = lab();
    on_both(&lab, "hostname twin.site$((N - 1))");
    lab.secmpi("run", "twin.site0:2,twin.site1:2").arg("./alltoall").run().succeeds().prints(FOUR_RANKS);
}

#[test]
fn stray_connections_do_not_end_the_job() {
    let lab = Lab::new(Sandbox::new().with_program("stream.c"), 3);
    let mut job = lab.secmpi("run", "node0:1,node1:1").words("--ports 9000-9000 ./stream 1000 stop").start();
    job.await_line("rank 1 streams");
    // Connections that close at once, speak HTTP, send noise, announce a long TLS record, or stay idle.
    let strays = r#"trap '' PIPE
        for target in node0/7420 node0/9000 node1/9000; do
            for round in {1..20}; do
                for words in '' 'GET / HTTP/1.0\r\n\r\n' '\x16\x03\x01\xff\xff'; do printf %b "$words" >/dev/tcp/$target; done
                head -c 20000 /dev/urandom >/dev/tcp/$target
                exec {idle}</dev/tcp/$target || exit
            done
        done 2>/dev/null; echo done; read"#;
    let mut scanner = lab.command(2, "bash").args(["-c", strays]).start();
    scanner.await_line("done");
    lab.sandbox.write("stop", "");
    job.finish().succeeds().prints("stream ok: 2 ranks on 2 hosts");
}

/// Neither host has its public address, and their private ones lead nowhere.
#[test]
fn hosts_behind_nat_reach_each_other_by_their_public_addresses() {
    let lab = lab();
    on_both(
        &lab,
        "ip address flush dev eth0; ip address add 192.168.$N.2/24 dev eth0
         ip route add 10.77.0.0/24 dev eth0; ip route add local 10.77.0.$N dev lo",
    );
    lab.sandbox.script("by-address", r#"host=$1; shift; exec ./rsh node$((${host##*.} - 1)) "$@""#);
    on_both(&lab, "ip route change 10.77.0.0/24 dev eth0 src 10.77.0.$N");
    let hosts = "--host 10.77.0.1:2,10.77.0.2:2 --rsh ./by-address --policy unattested";
    lab.sandbox.secmpi(&format!("run {hosts} ./alltoall")).run().succeeds().prints(FOUR_RANKS).lacks("slow path");

    // ssh's settings may be all that knows the address.
    let settings = r#"[ "$1" != -G ] || exec echo hostname 10.77.0.$((${2#node} + 1)); exec ./rsh "$@""#;
    lab.sandbox.script("ssh", settings);
    lab.sandbox.secmpi("doctor --host node0,node1 --rsh ./ssh --policy unattested").run().succeeds();
}
