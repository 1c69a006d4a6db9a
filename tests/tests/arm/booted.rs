//! What needs Hafnium and Kitten.

use std::fs;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::process::Signal;
use secmpi_tests::{Run, Sandbox, eventually};

use crate::cluster::{CUT_CABLE, Cluster, PATIENCE, PRIMARYS_MEMORY, SHOW_MEMORY, with_binaries};

/// It is in the text of `tests/mpi/kitten.c`, which fills its messages and its output with it.
const MARKER: &str = "secmpi marker in an Arm job";

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn ping_pong_and_allreduce_are_correct_on_two_nodes_in_every_run() {
    let runs: usize = std::env::var("ARM_RUNS").map_or(20, |runs| runs.parse().unwrap());
    let cluster = Cluster::described("", &["a"]).up(2, "");
    for (_, suite) in (0..runs).zip(["aegis-128x2", "aes-256-gcm", "chacha20-poly1305"].iter().cycle()) {
        let outcome = cluster.run(&format!("--suite {suite} --receipt receipt.json -np 2 -x WORD={suite} ./app"));
        outcome.succeeds().says("at level simulated").prints(&format!("is correct on 2 ranks, {suite}"));
    }
    writeln!(io::stderr(), "{runs} runs of {runs} were correct, without a reboot").unwrap();
    cluster.secmpi("receipt verify receipt.json").succeeds();
    cluster.run("-np 3 ./app").fails().says("cannot run 3");
    cluster.secmpi("vm down --cluster c").succeeds();
    cluster.0.assert_nothing_left();
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn a_node_with_the_most_vms_boots_runs_a_job_and_comes_down() {
    let cluster = Cluster::described("", &["a", "b", "c", "d", "e", "f", "g"]);
    cluster.0.write("node.toml", cluster.read("node.toml").replace("memory_mib = 512", "memory_mib = 1152"));
    cluster.boot(1, "").succeeds().prints("VMs tested: 7");
    cluster.secmpi("vm list --cluster c").succeeds().prints("node1/g: up, at 127.0.0.1:");
    cluster.secmpi("vm down --cluster c").succeeds();
    cluster.0.assert_nothing_left();
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn a_staged_input_is_read_a_result_is_fetched_and_the_second_job_finds_nothing_of_the_first() {
    let cluster = Cluster::described("", &["a"]).up(2, "");
    cluster.compile("-o files", "tests/arm/files.c");
    for (input, sum) in [("1 2 3", 6), ("40 2", 42)] {
        cluster.0.write("input", input);
        let outcome = cluster
            .0
            .secmpi("run --cluster c --stage-in input ./files")
            .start()
            .send("hello\n")
            .finish_within(PATIENCE);
        let time: u64 = outcome.succeeds().stdout.split_whitespace().nth(1).unwrap().parse().unwrap();
        assert!(SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs().abs_diff(time) < PATIENCE.as_secs());
        assert_eq!(cluster.read("out/sum-0"), format!("{sum} on node1/a after hello\n"));
        assert_eq!(cluster.read("out/sum-1"), format!("{sum} on node2/a after nothing\n"));
    }
    cluster.run("./files shared").exits(1).says("several ranks cannot write \"shared\"");
    cluster.compile("--fortran -o sum", "tests/mpi/sum.f90");
    cluster.run("./sum").succeeds().prints("ok");
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn programs_link_without_warnings_and_what_needs_a_shared_library_fails_in_the_documented_way() {
    let cluster = Cluster::described("", &["a", "b"]).up(1, "");
    cluster.compile("-Wl,--fatal-warnings --fortran -o sum", "tests/mpi/sum.f90");
    cluster.compile("-Wl,--fatal-warnings -o lookups", "tests/arm/lookups.c");
    cluster.run("./sum").succeeds().prints("ok");
    cluster.run("./lookups").succeeds().prints("a Kitten VM cannot load shared libraries");
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn no_marker_is_in_the_image_or_in_what_the_relay_sees_on_the_mailbox_or_the_ring() {
    for (channel, vms) in [("mailbox", ["a", "b"]), ("ring", ["a", "b"]), ("ring", ["A", "B"])] {
        let (cluster, seen) =
            (Cluster::described(&format!("channel = '{channel}'"), &vms), Arc::new(Mutex::new(Vec::new())));
        let copy = seen.clone();
        cluster.tap(move |frame| copy.lock().unwrap().extend_from_slice(frame));
        let cluster = cluster.up(2, &format!("{CUT_CABLE}\n{SHOW_MEMORY}"));
        cluster.run("-np 3 ./app").succeeds().prints(MARKER);
        let id = cluster.run("--detach -np 2 ./app compute").succeeds().stdout.trim().to_owned();
        let places = cluster.places("memory", MARKER);
        assert!(!places.is_empty() && places.iter().all(|&place| place >= PRIMARYS_MEMORY), "{places:x?}");
        cluster.secmpi(&format!("stop {id}")).succeeds();

        // Nor is it left anywhere in the node, its rings included.
        for file in ["bundle.bin", "console.log", "memory"] {
            assert_eq!(cluster.places(file, MARKER), [0; 0], "in {file}");
        }
        let seen = seen.lock().unwrap();
        assert!(seen.len() as u64 > 2 * fs::metadata(cluster.0.path("app")).unwrap().len());
        cluster.0.write("c/arm/node1/cable", &*seen);
        assert_eq!(cluster.places("cable", MARKER), [0; 0]);
    }
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn an_altered_frame_ends_the_job() {
    let (cluster, is_altering) = (Cluster::described("", &["a"]), Arc::new(AtomicBool::new(false)));
    let switch = is_altering.clone();
    // Only the long pings fill a frame from node 1 to node 2.
    cluster.tap(move |frame| {
        if switch.load(Relaxed) && frame.len() > 4000 && frame[5] == 2 {
            frame[2000] ^= 1;
        }
    });
    let cluster = cluster.up(2, CUT_CABLE);
    is_altering.store(true, Relaxed);
    cluster
        .run("./app")
        .fails()
        .says("authentication failed between")
        .says("node1/a")
        .says("node2/a")
        .lacks("is correct");
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn an_altered_or_substituted_image_is_refused_and_the_console_is_kept() {
    let cluster = Cluster::described("", &["a"]);
    let altered =
        cluster.boot(1, "cp bundle.bin ../../..; printf altered | dd of=bundle.bin bs=1 seek=3000000 conv=notrunc");
    let refusal = "secmpi-loader: refused: the bundle is altered";
    altered.fails().says(refusal).says("c/node1-console.log").lacks("admitted");
    assert!(cluster.read("c/node1-console.log").contains(refusal) && !cluster.0.path("c/arm").exists());

    // The owner has signed that one too, so the loader boots it, and the appraisal must refuse it.
    cluster.0.write("node.toml", cluster.read("node.toml").replace("128", "126"));
    cluster.boot(1, "cp ../../../bundle.bin .").fails().says("the measurement check failed").lacks("correct");
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn a_rank_that_fails_ends_its_job_and_leaves_its_vm_fit_for_the_next() {
    let cluster = Cluster::described("", &["a", "b"]).up(1, "");
    cluster.run("./app crash").exits(139).says("node1/b has crashed: a segmentation fault on 0x0");
    cluster.run("./app abort").exits(134).says("node1/b aborted");
    cluster.run("./app status").exits(7);
    cluster.run("./app desert").exits(1).says("rank 1 exits without MPI_Finalize");
    cluster.run("./app").succeeds();
    cluster.secmpi("vm reset --cluster c").succeeds().prints("VMs tested: 2");
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn a_service_attests_the_vms_again_while_a_rank_computes() {
    let cluster = Cluster::described("", &["a", "b"]).up(1, "");
    cluster.0.write("policy.toml", format!("reattest_seconds = 2\n{}", cluster.read("c/policy.toml")));
    cluster.0.write("owners", cluster.secmpi("attest key").stdout);
    let serve = "attest serve --policy policy.toml --owners owners --state state --listen 127.0.0.1:0";
    let mut service = cluster.0.secmpi(serve).start();
    let address = service.await_line("--attest ").split_once("--attest ").unwrap().1.to_owned();
    let mut job = cluster.0.secmpi(&format!("run --cluster c --attest {address} ./app compute")).start();
    let logged = |event| cluster.read("state/audit.log").matches(&format!(r#""event":"{event}""#)).count();
    assert!(eventually(PATIENCE, || logged("admitted") >= 8));

    cluster.0.write("policy.toml", "version = 1\n");
    service.signal(Signal::HUP);
    job.finish_within(PATIENCE).fails().says("failed to attest again");
    assert!(logged("refused") > 0);
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn the_login_lists_stops_and_starts_the_vms_and_cannot_read_them() {
    let cluster = Cluster::described("primary = 'linux'\nchannel = 'ring'", &["A", "b"]).up(1, "");
    let typed = |line: &str, shown: &str| {
        let mut login = cluster.0.secmpi("vm login --cluster c node1").start();
        login.send(format!("{line}; echo END$?\n")).await_line_within(shown, PATIENCE);
        login.finish()
    };
    typed("secmpi-vms stop A; secmpi-vms stop b; secmpi-vms list", "END0")
        .prints("A stopped on core 1")
        .prints("b stopped");
    let mut job = cluster.0.secmpi("run --cluster c -x WORD=w ./app").start();
    typed("sleep 3; secmpi-vms stop c", "END1").prints("there is no VM");
    assert!(job.is_running());
    typed("secmpi-vms start A; secmpi-vms start b; secmpi-vms list", "END0").prints("b running on core 0");
    job.finish_within(PATIENCE).succeeds().prints("is correct on 2 ranks, w");

    // The first address is the clock's, and the others are in the VMs.
    typed("devmem 0x09010000 32", "END0");
    for address in ["0x58f00000", "0x54000000"] {
        typed(&format!("devmem {address} 32"), "END13").prints("Stage-2 page fault");
    }
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn the_benchmark_gives_the_rings_round_trip_and_every_other_figure_and_labels_them_emulated() {
    let sandbox = Sandbox::new();
    let mut bench = sandbox.secmpi("bench --arm --rounds 1 --seconds 0.5");
    let outcome = with_binaries(bench.env("PATH", std::env::var_os("PATH").unwrap())).finish_within(6 * PATIENCE);
    writeln!(io::stderr(), "{}", outcome.succeeds().prints("EMULATED by QEMU").stdout).unwrap();
    let file = |name| fs::read_to_string(sandbox.path("secmpi-bench").join(name)).unwrap();
    let report: serde_json::Value = serde_json::from_str(&file("bench.json")).unwrap();
    let results = report["results"].as_array().unwrap();
    assert_eq!(results.len(), 6 * 9 + 3 * 7);
    let plots = ["latency.svg", "bandwidth.svg", "noise.svg", "kernels.svg", "isolation.svg"].map(file);
    assert!(plots.iter().all(|svg| svg.contains("EMULATED")));
    sandbox.assert_nothing_left();
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn the_benchmark_counts_the_instructions_that_isolation_adds_to_bare_kitten() {
    let sandbox = Sandbox::new();
    let mut bench = sandbox.secmpi("bench --arm --isolation-only --rounds 1");
    let outcome = with_binaries(bench.env("PATH", std::env::var_os("PATH").unwrap())).finish_within(PATIENCE);
    outcome.succeeds().prints("Kitten without Hafnium").lacks("kitten-mailbox");
    let report = fs::read(sandbox.path("secmpi-bench/bench.json")).unwrap();
    let report: serde_json::Value = serde_json::from_slice(&report).unwrap();
    let figure = |row: &str, measure: &str| {
        let mut results = report["results"].as_array().unwrap().iter();
        let found = results.find(|series| series["link"] == row && series["measure"] == measure);
        found.unwrap()["median"].as_f64().unwrap()
    };

    // Only a clock that counts instructions sees just the kernel's 100 ticks, and a few instructions for an element.
    assert!((90.0..=110.0).contains(&figure("bare", "interruptions")));
    for row in ["bare", "kitten-primary", "linux-primary"] {
        assert!((2000.0..10_000.0).contains(&figure(row, "triad of 1000 elements")), "{row}");
    }
    for row in ["kitten-primary", "linux-primary"] {
        for measure in ["triad of 1000 elements", "1000 random updates", "system call", "share of interruptions"] {
            assert!(figure(row, measure) > figure("bare", measure), "{measure} on {row}");
        }
    }
    sandbox.assert_nothing_left();
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn a_benchmark_that_is_killed_leaves_no_node_running() {
    let sandbox = Sandbox::new();
    let mut bench = sandbox.secmpi("bench --arm --isolation-only --rounds 1");
    let mut job = with_binaries(bench.env("PATH", std::env::var_os("PATH").unwrap()));
    // A cluster is up once a `secmpi run` names it and the benchmark's program. The brackets keep grep from finding itself.
    let search = r#"grep -qas "$TMPDIR.*kitten-benc[h]" /proc/[0-9]*/cmdline"#;
    let cluster_is_up = || sandbox.command("sh").args(["-c", search]).run().code == Some(0);
    assert!(eventually(PATIENCE, cluster_is_up));
    job.signal(Signal::KILL);
    job.finish_within(PATIENCE);
    sandbox.assert_nothing_left();
}
