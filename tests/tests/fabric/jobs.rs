//! Jobs get the right data over a fabric, show nothing on it, and say what carried them.

use secmpi_tests::{Lab, Mpi, Run, Sandbox, assert_secret, repository};

fn assert_correct(sandbox: Sandbox, nodes: usize, ranks: usize, options: &str) {
    let words = format!("run --local {nodes} --fabric tcp {options} -np {ranks} --map-by node ./correctness");
    let outcome = sandbox.secmpi(&words).run();
    outcome.succeeds().prints(&format!("correctness ok: {ranks} ranks on {nodes} hosts")).lacks("UCX  WARN");
    outcome.says("encrypted by sectcp over the fabric tcp, and ");
    assert!(outcome.bytes_by_sectcp() > 1 << 20);
    sandbox.assert_nothing_left();
}

#[test]
fn two_ranks_of_an_ordinary_user() {
    assert_correct(Sandbox::unprivileged().with_program("correctness.c"), 2, 2, "");
}

#[test]
fn four_ranks_on_three_nodes() {
    assert_correct(Sandbox::new().with_program("correctness.c"), 3, 4, "");
}

#[test]
fn open_mpi_5_over_libfabric_2() {
    let Some(mpi) = Mpi::version_5() else { return };
    let sandbox = Sandbox::new();
    sandbox.add_program(&mpi, "correctness.c");
    let mut secmpi = sandbox.secmpi("run --local 2 --fabric tcp --mpirun");
    secmpi.arg(mpi.tool("mpirun")).env("LD_LIBRARY_PATH", mpi.tool("../lib"));
    secmpi.words("-np 2 --map-by node ./correctness").run().succeeds().prints("correctness ok: 2 ranks on 2 hosts");
}

#[test]
fn every_operation_of_the_transport_works_and_a_killed_peer_is_noticed() {
    let sandbox = Sandbox::new();
    let source = repository("tests/ucx/transport.c");
    sandbox.command("cc").arg(source).words("-std=gnu11 -o transport -luct -lucs").run().succeeds();
    let case = |name| sandbox.secmpi(&format!("run --local 1 --fabric tcp -np 1 ./transport eth0 {name}")).run();
    case("operations").succeeds().prints("operations ok");
    case("killed").fails().says("the stream ended without its closing record").lacks("killed ok");
}

#[test]
fn a_capture_holds_no_marker_and_the_receipt_names_the_fabric() {
    let sandbox = Sandbox::new().with_program("markers.c");
    let options = "--local 2 --fabric tcp --capture link.pcap --receipt receipt.json";
    let job = "-np 2 --map-by node --stdin 1 -x SECRET=MARKER-env. ./markers MARKER-argv.";
    let outcome = sandbox.secmpi(&format!("run {options} {job}")).start().send("MARKER-stdin.\n").finish();
    outcome.succeeds().prints("got argv. env. stdin.").prints("markers ok: 2 ranks on 2 hosts");
    assert_secret(&std::fs::read(sandbox.path("link.pcap")).unwrap(), 12 << 20);
    sandbox.secmpi("receipt verify receipt.json").run().succeeds().prints("carried by the fabric tcp\n");
}

#[test]
fn ranks_have_no_socket_and_strangers_at_the_carriers_port_do_no_harm() {
    let lab = Lab::new(Sandbox::new().with_program("stream.c"), 2);
    let mut job = lab.secmpi("run", "node0:1,node1:1").words("--fabric tcp ./stream 100000 stop").start();
    job.await_line("rank 1 streams");
    let status = lab.sandbox.secmpi("status --json").run();
    let jobs: serde_json::Value = serde_json::from_str(&status.succeeds().stdout).unwrap();
    assert_eq!(jobs[0]["fabric"], "tcp");
    lab.sandbox.secmpi("status").arg(jobs[0]["id"].as_str().unwrap()).run().succeeds().prints("fabric:    tcp\n");

    lab.admin(1, "ss -Htanp").lacks("\"stream\"");
    // Beside the agent, only the carrier listens.
    let listener = lab.admin(1, "ss -Hltn '( not sport = :7420 )' | awk '{print $4}'").stdout;
    let (address, port) = listener.trim().rsplit_once(':').unwrap();
    for noise in ["true", "echo hello", "head -c 100000 /dev/zero", "yes | head -c 100000"] {
        lab.admin(0, &format!("exec 3<>/dev/tcp/{address}/{port}; ({noise}) >&3 || true"));
    }
    lab.sandbox.write("stop", "");
    job.finish().succeeds().prints("stream ok: 2 ranks on 2 hosts");
    lab.assert_nothing_left();
}

#[test]
fn a_provider_that_is_missing_is_an_error_that_lists_the_others() {
    let sandbox = Sandbox::new();
    let outcome = sandbox.secmpi("run --local 2 --fabric nonesuch -np 2 echo ran").run();
    let is_listing = |line: &str| {
        let listed = line.split_once("no provider `nonesuch` that works here; it has: ").map(|(_, list)| list);
        line.contains("node") && listed.is_some_and(|list| list.split(", ").any(|provider| provider == "tcp"))
    };
    outcome.fails().check(outcome.stdout.is_empty() && outcome.stderr.lines().any(is_listing), "the nodes' providers");
    sandbox.assert_nothing_left();
}

#[test]
fn only_a_job_with_a_fabric_needs_libfabric() {
    let sandbox = Sandbox::new();
    sandbox.write("broken/libfabric.so.1", "not a library");
    let run = |options: &str| {
        let mut secmpi = sandbox.secmpi(&format!("run --local 2 {options} -np 2 echo ran"));
        secmpi.env("LD_LIBRARY_PATH", sandbox.path("broken")).run()
    };
    run("--fabric tcp").fails().says("cannot load libfabric").says("install it");
    run("--fabric auto").succeeds().says("so the job runs over TCP").lacks("over the fabric");
}

#[test]
fn doctor_lists_the_providers() {
    let outcome = Sandbox::new().secmpi("doctor").run();
    let is_listing = |line: &str| line.starts_with("ok   fabrics") && line.contains("tcp");
    outcome.succeeds().check(outcome.stdout.lines().any(is_listing), "the provider tcp");
}

#[test]
fn bench_compares_the_fabric_with_plain_ucx() {
    let sandbox = Sandbox::new();
    sandbox.secmpi("bench --quick --seconds 0.01 --fabric tcp --workloads latency").run().succeeds();
    let report = std::fs::read(sandbox.path("secmpi-bench/bench.json")).unwrap();
    let report: serde_json::Value = serde_json::from_slice(&report).unwrap();
    let results = report["results"].as_array().unwrap().iter().filter(|series| series["measure"] == "latency 8 B");
    assert_eq!(Vec::from_iter(results.map(|series| &series["link"])), ["ucx-fabric", "sectcp-fabric"]);
}
