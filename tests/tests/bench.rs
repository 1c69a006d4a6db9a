//! `secmpi bench`: that every link carries its workloads and is reported. No test here judges a speed.

use secmpi_tests::{Lab, Mpi, Outcome, PATIENCE, Run, Sandbox, built, skip, which};
use serde_json::Value;

const BRIEFLY: &str = "bench --quick --seconds 0.01";

fn report(sandbox: &Sandbox) -> Value {
    serde_json::from_slice(&std::fs::read(sandbox.path("secmpi-bench/bench.json")).unwrap()).unwrap()
}

/// The links that have a figure for `measure`.
fn measured(report: &Value, measure: &str) -> Vec<String> {
    let results = report["results"].as_array().unwrap().iter();
    let real = results.filter(|series| series["measure"] == measure && series["median"].as_f64().unwrap() > 0.0);
    real.map(|series| series["link"].as_str().unwrap().into()).collect()
}

/// One benchmark runs many jobs, so it gets more time than other commands.
fn bench(sandbox: &Sandbox, options: &str) -> Outcome {
    sandbox.secmpi(&format!("{BRIEFLY} {options}")).start().finish_within(3 * PATIENCE)
}

#[test]
fn an_ordinary_user_compares_plaintext_with_sectcp() {
    let sandbox = Sandbox::unprivileged();
    bench(&sandbox, "--links tcp,sectcp-aegis-128x2,private --workloads latency,bandwidth,startup")
        .succeeds()
        .prints("CPU s/GB")
        .says("round 1: built-in on tcp");
    let report = report(&sandbox);
    assert_eq!(report["version"], 1);
    for measure in ["latency 8 B", "bandwidth 4 MiB", "start-up"] {
        assert_eq!(measured(&report, measure), ["tcp", "sectcp-aegis-128x2", "private"]);
    }
    assert!(report["targets"][0]["met"].is_boolean());
    assert!(std::fs::read_to_string(sandbox.path("secmpi-bench/bandwidth.svg")).unwrap().contains(">sectcp-aegis"));
    sandbox.assert_nothing_left();
}

#[test]
fn several_ranks_a_node_run_on_open_mpis_own_tcp_and_another_installation() {
    let sandbox = Sandbox::new();
    let options = format!("--links tcp,btl-tcp --baseline {} --ranks 2 --workloads rate,alltoall", built("").display());
    bench(&sandbox, &options).succeeds().prints("4 ranks in two namespaces on one veth; cubic;");
    assert_eq!(measured(&report(&sandbox), "alltoall 64 KiB"), ["tcp", "btl-tcp", "baseline"]);
}

#[test]
fn a_relay_delays_and_loses_packets() {
    if std::fs::File::options().read(true).write(true).open("/dev/net/tun").is_err() {
        return skip("the relay needs /dev/net/tun");
    }
    let sandbox = Sandbox::new();
    bench(&sandbox, "--links tcp --workloads latency --delay 5 --loss 0.1")
        .succeeds()
        .prints("5 ms apart with 0.1% loss");
    assert!(report(&sandbox)["results"][0]["min"].as_f64().unwrap() >= 5000.0);
    bench(&sandbox, "--links tcp --workloads latency --loss 100 --timeout 3").exits(1).prints("tcp is UNAVAILABLE");
    sandbox.assert_nothing_left();
}

#[test]
fn real_vpns_carry_the_messages() {
    let tun = std::fs::File::options().read(true).write(true).open("/dev/net/tun");
    if tun.is_err() || ["openvpn", "wg", "wireguard-go"].iter().any(|program| which(program).is_none()) {
        return skip("needs /dev/net/tun, openvpn, wireguard-tools and wireguard-go");
    }
    let sandbox = Sandbox::new();
    bench(&sandbox, "--links openvpn-tuned,wireguard --workloads latency").succeeds().prints("inside OpenVPN 2.");
    assert_eq!(measured(&report(&sandbox), "latency 8 B"), ["openvpn-tuned", "wireguard"]);
    sandbox.assert_nothing_left();
}

#[test]
fn rounds_are_added_until_each_ratio_has_an_interval() {
    let sandbox = Sandbox::new();
    let options = "--links tcp,sectcp-default --workloads latency --seconds 0.01 --precision 0 --minutes 0.02";
    sandbox.secmpi("bench").words(options).run().succeeds().says("round 7: built-in").prints(" to ");
    let ratio = &report(&sandbox)["ratios"][0];
    assert_eq!([&ratio["link"], &ratio["base"]], ["sectcp-default", "tcp"]);
    let bounds = [&ratio["interval"]["low"], &ratio["median"], &ratio["interval"]["high"]];
    assert!(bounds.map(|bound| bound.as_f64().unwrap()).is_sorted());
}

#[test]
fn iperf_runs_on_a_limited_link_bare_and_in_a_job() {
    let sandbox = Sandbox::new();
    bench(&sandbox, "--links tcp,private --workloads iperf --rate 0.1").succeeds().prints("limited to 0.1 Gbit/s");
    let report = report(&sandbox);
    for measure in ["iperf3, one stream", "ping beside iperf3"] {
        assert_eq!(measured(&report, measure), ["tcp", "private"]);
    }
    let is_limited = |series: &Value| series["unit"] != "MB/s" || series["max"].as_f64().unwrap() < 25.0;
    assert!(report["results"].as_array().unwrap().iter().all(is_limited), "{report}");
}

#[test]
fn mpich_runs_over_libfabric_bare_and_in_a_job() {
    let Some(mpich) = Mpi::mpich() else { return };
    let sandbox = Sandbox::new();
    let options = format!("--links tcp,private --workloads mpich --mpich {}", mpich.tool("..").display());
    bench(&sandbox, &options).succeeds();
    assert_eq!(measured(&report(&sandbox), "MPICH over OFI, bandwidth 1 MiB"), ["tcp", "private"]);
}

#[test]
#[ignore = "needs PyTorch; run `make test-applications`"]
fn gloo_runs_bare_and_in_a_job() {
    let sandbox = Sandbox::new();
    bench(&sandbox, "--links tcp,private --workloads gloo").succeeds();
    assert_eq!(measured(&report(&sandbox), "gloo allreduce 16 MiB"), ["tcp", "private"]);
}

#[test]
fn a_volume_is_measured_beside_sshfs() {
    let tun = std::fs::File::options().read(true).write(true).open("/dev/net/tun");
    if tun.is_err() || which("openvpn").is_none() {
        return skip("needs /dev/net/tun, openvpn, wireguard-tools and wireguard-go");
    }
    let sandbox = Sandbox::new();
    let workloads = "--workloads volume,volume-memory,volume-files --volume-scale 0.002";
    bench(&sandbox, &format!("--links sectcp-aegis-128x2,openvpn-tuned {workloads}"))
        .succeeds()
        .prints("sequential write 3 MiB: speed / best VPN (openvpn-tuned)")
        .prints("time for 10x files");
    let report = report(&sandbox);
    assert_eq!(measured(&report, "sequential read 3 MiB"), ["sectcp-aegis-128x2", "openvpn-tuned"]);
    for measure in ["first node's memory for 17 MiB", "second node's memory for 17 MiB", "many files (200)"] {
        assert_eq!(measured(&report, measure), ["sectcp-aegis-128x2"]);
    }
    assert_eq!(std::fs::read_dir(sandbox.path("secmpi-bench")).unwrap().count(), 2);
    sandbox.assert_nothing_left();
}

#[test]
fn hosts_are_reached_through_rsh() {
    let lab = Lab::new(Sandbox::new(), 2);
    let options = "--host node0,node1 --rsh ./rsh --links sectcp-aes-256-gcm --workloads allreduce";
    bench(&lab.sandbox, options).succeeds().prints("node0 and node1");
    assert_eq!(measured(&report(&lab.sandbox), "allreduce 64 KiB"), ["sectcp-aes-256-gcm"]);
    bench(&lab.sandbox, "--host node0,absent --rsh ./rsh").exits(1).says("cannot reach absent").says("no host absent");
    lab.assert_nothing_left();
}

#[test]
fn a_link_that_cannot_be_set_up_is_reported_with_its_reason() {
    let sandbox = Sandbox::new();
    sandbox.script("openssl", "echo out of entropy >&2; exit 1");
    sandbox.script("openvpn", "exit 1");
    let mut command = sandbox.secmpi(&format!("{BRIEFLY} --links tcp,openvpn-gcm --workloads rate"));
    command.env("PATH", format!("{}:/usr/bin:/bin", sandbox.path("").display()));
    command.run().exits(1).prints("openvpn-gcm is UNAVAILABLE: out of entropy");
    let report = report(&sandbox);
    assert!(report["links"][1]["unavailable"].as_str().unwrap().contains("out of entropy"));
    assert_eq!(measured(&report, "rate 8 B"), ["tcp"]);
}

#[test]
fn a_program_that_does_not_load_the_measured_library_gives_no_figure() {
    let sandbox = Sandbox::new();
    sandbox.script("cg.A.x", "echo ' Mop/s total = 9'; echo ' Verification    = SUCCESSFUL'");
    bench(&sandbox, "--links tcp --workloads npb --npb .").exits(1).prints("does not load");
    assert_eq!(measured(&report(&sandbox), "NPB CG.A"), [""; 0]);
}

#[test]
fn bad_options_are_refused_before_anything_runs() {
    let sandbox = Sandbox::new();
    for (options, message) in [
        ("--links ipsec", "choose from tcp"),
        ("--workloads osu", "--osu <DIR>"),
        ("--osu .", "holds no osu_latency"),
        ("--npb .", "holds no program such as cg.A.x"),
        ("--host a", "exactly two"),
        ("--rounds 0", "--rounds"),
        ("--cores 0,99999", "names core"),
        ("--congestion absent", "lacks the congestion control absent"),
        ("--baseline .", "--baseline takes the prefix"),
        ("--loss 101", "from 0 to 100"),
        ("--ranks 2 --workloads hpcc", "drop --ranks"),
        ("--mpirun /bin/true", "is not Open MPI's"),
    ] {
        bench(&sandbox, options).fails().says(message).lacks("Trying");
    }
}

#[test]
fn a_workload_that_was_named_and_runs_on_no_link_is_a_failure() {
    let sandbox = Sandbox::new();
    sandbox.script("bin/hpcc", "exit 1");
    let mut command = sandbox.secmpi(&format!("{BRIEFLY} --links tcp-tuned --workloads hpcc"));
    command.env("PATH", format!("{}:/usr/bin:/bin", sandbox.path("bin").display()));
    command.run().exits(1).prints("runs on none of the usable links");
}

#[test]
fn an_application_runs_once_app_links_names_a_link() {
    if which("lmp").is_none() {
        return skip("needs lammps");
    }
    let sandbox = Sandbox::new();
    let options = "--links btl-tcp --workloads lammps";
    let unplaced = bench(&sandbox, options);
    unplaced.fails().check(format!("{unplaced}").contains("see --links and --app-links"), "advice");
    bench(&sandbox, &format!("{options} --app-links btl-tcp")).succeeds();
}
