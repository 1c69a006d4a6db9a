//! Arm clusters. The tests that boot one need Hafnium and Kitten, so only `make test-arm` runs them.

use secmpi_tests::{Outcome, Run, Sandbox, eventually, repository, which};
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// `tests/mpi/kitten.c` fills its messages and its output with this.
const MARKER: &str = "secmpi marker in an Arm job";
/// Emulation on a busy machine is slow.
const PATIENCE: Duration = Duration::from_secs(600);

struct Cluster(Sandbox);

impl Cluster {
    /// Nodes with these VMs each, and the test program.
    fn up(nodes: u8, vms: &[&str]) -> Self {
        Self::up_with("", nodes, vms)
    }

    /// `settings` are further lines of the nodes' description.
    fn up_with(settings: &str, nodes: u8, vms: &[&str]) -> Self {
        let cluster = Self(Sandbox::new());
        let tables: String = vms.iter().map(|name| format!("[[vm]]\nname = '{name}'\nmemory_mib = 128\n")).collect();
        cluster.0.write("node.toml", format!("version = 1\nmemory_mib = 512\n{settings}\n{tables}"));
        let words = format!("vm up --platform hafnium --nodes {nodes} --description node.toml --cluster c");
        with_binaries(&cluster.0, &words).succeeds().prints("ping-pong and allreduce are correct");
        let mut compile = cluster.0.secmpi("cc --target kitten -O2 -o app");
        compile.arg(repository("tests/mpi/kitten.c")).start().finish_within(PATIENCE).succeeds();
        cluster
    }

    fn run(&self, words: &str) -> Outcome {
        self.0.secmpi(&format!("run --cluster c {words}")).start().finish_within(PATIENCE)
    }

    /// Plays the host: `script` runs in each node's directory just before QEMU does, and may change `"$@"`.
    fn run_on_host(&self, script: &str, words: &str) -> Outcome {
        let qemu = which("qemu-system-aarch64").unwrap();
        self.0.script("host/qemu-system-aarch64", &format!("{script}\nexec {} \"$@\"", qemu.display()));
        let mut command = self.0.secmpi(&format!("run --cluster c {words}"));
        command.env("PATH", format!("{}:/usr/bin:/bin", self.0.path("host").display()));
        command.start().finish_within(PATIENCE)
    }

    /// Runs with `tap` in the cable of node 1, where it gets each frame that the node's relay sends or is sent.
    fn run_tapped(&self, words: &str, tap: impl FnMut(&mut [u8]) + Send + 'static) -> Outcome {
        let (near, far) = (self.0.path("c/arm/node1/network.sock"), self.0.path("c/arm/node1/tapped.sock"));
        let _ = (fs::remove_file(&near), fs::remove_file(&far));
        let (listener, tap) = (UnixListener::bind(near).unwrap(), Arc::new(Mutex::new(tap)));
        std::thread::spawn(move || {
            let (switch, mut node) = (listener.accept().unwrap().0, None);
            assert!(eventually(PATIENCE, || UnixStream::connect(&far).map(|socket| node = Some(socket)).is_ok()));
            let node = node.unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| copy_frames(&node, &switch, &tap));
                scope.spawn(|| copy_frames(&switch, &node, &tap));
            });
        });
        self.run_on_host(
            r#"case $PWD in */node1) set -- $(echo "$@" | sed s/network.sock/tapped.sock/) ;; esac"#,
            words,
        )
    }

    fn console(&self, node: u8) -> String {
        fs::read_to_string(self.0.path(&format!("c/arm/node{node}/console.log"))).unwrap()
    }
}

fn with_binaries(sandbox: &Sandbox, words: &str) -> Outcome {
    let mut command = sandbox.secmpi(words);
    for variable in ["HAFNIUM_IMAGE", "KITTEN_IMAGE"] {
        command.env(variable, std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable}")));
    }
    command.start().finish_within(PATIENCE)
}

fn copy_frames(mut from: &UnixStream, mut to: &UnixStream, tap: &Mutex<impl FnMut(&mut [u8])>) -> io::Result<()> {
    loop {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        from.read_exact(&mut frame)?;
        tap.lock().unwrap()(&mut frame);
        to.write_all(&[&length, &frame[..]].concat())?;
    }
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn ping_pong_and_allreduce_are_correct_on_two_nodes_in_every_run() {
    let runs: usize = std::env::var("ARM_RUNS").map_or(20, |runs| runs.parse().unwrap());
    let cluster = Cluster::up(2, &["a"]);
    for (_, suite) in (0..runs).zip(["aegis-128x2", "aes-256-gcm", "chacha20-poly1305"].iter().cycle()) {
        let outcome = cluster.run(&format!("--suite {suite} --receipt receipt.json -np 2 -x WORD={suite} ./app"));
        outcome.succeeds().says("at level simulated").prints(&format!("is correct on 2 ranks, {suite}"));
    }
    writeln!(io::stderr(), "{runs} runs of {runs} were correct").unwrap();
    cluster.0.secmpi("receipt verify receipt.json").run().succeeds();
    cluster.run("-np 3 ./app").fails().says("cannot run 3");
    cluster.run("/bin/true").fails().says("not a static arm64 executable");
    cluster.0.secmpi("vm down --cluster c").run().succeeds();
    cluster.0.assert_nothing_left();
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn the_relay_sees_no_marker_and_an_altered_frame_ends_the_job() {
    let (cluster, seen) = (Cluster::up(2, &["a"]), Arc::new(Mutex::new(Vec::new())));
    let copy = seen.clone();
    let outcome = cluster.run_tapped("./app", move |frame| copy.lock().unwrap().extend_from_slice(frame));
    outcome.succeeds().prints(MARKER);
    let seen = seen.lock().unwrap();
    assert!(seen.len() > 600_000, "the tap saw only {} bytes", seen.len());
    assert!(!seen.windows(MARKER.len()).any(|text| text == MARKER.as_bytes()));
    assert!(cluster.console(1).contains("VM 2: ") && !(cluster.console(1) + &cluster.console(2)).contains(MARKER));

    let outcome = cluster.run_tapped("./app", |frame| {
        // Only the long pings fill a frame to node 2.
        if frame.len() > 4000 && frame[5] == 2 {
            frame[2000] ^= 1;
        }
    });
    outcome.fails().says("authentication failed between").says("node1/a").says("node2/a").lacks("is correct");
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn an_altered_or_substituted_image_is_refused() {
    let cluster = Cluster::up(1, &["a"]);
    fs::copy(cluster.0.path("c/arm/node1/bundle.bin"), cluster.0.path("self-test.bin")).unwrap();
    let altered = cluster.run_on_host("printf altered | dd of=bundle.bin bs=1 seek=3000000 conv=notrunc", "./app");
    altered.fails().says("secmpi-loader: refused: the bundle is altered").lacks("admitted");
    // The owner has signed this one too, so the loader boots it, and the appraisal must refuse it.
    let substituted = cluster.run_on_host("cp ../../../self-test.bin bundle.bin", "./app");
    substituted.fails().says("node1/a was not admitted: the measurement check failed").lacks("correct");
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn a_crashed_secondary_leaves_its_neighbour_running() {
    let cluster = Cluster::up(1, &["a", "b"]);
    cluster.run("./app crash").fails().says("node1/b has crashed").says("stopped node1/a, which still ran");
    assert!(!cluster.console(1).contains("X00: "), "the crashed VM's registers are on the console");
    cluster.run("./app abort").fails().says("node1/b aborted");
    cluster.run("./app status").exits(7);
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn mpi_runs_through_rings_under_either_primary_and_a_crash_still_shows() {
    for primary in ["kitten", "linux"] {
        let cluster = Cluster::up_with(&format!("primary = '{primary}'\nchannel = 'ring'"), 2, &["a", "b"]);
        cluster.run("-x WORD=w ./app").succeeds().prints("is correct on 4 ranks, w");
        assert_eq!(cluster.console(1).contains("VM 1: "), primary == "kitten", "{}", cluster.console(1));
        cluster.run("-np 2 ./app crash").fails().says("node1/b has crashed").says("stopped node1/a, which still ran");
    }
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn the_benchmark_gives_every_figure_and_labels_it_emulated() {
    let sandbox = Sandbox::new();
    with_binaries(&sandbox, "bench --arm --quick --seconds 0.01").succeeds().prints("EMULATED by QEMU");
    let file = |name| fs::read_to_string(sandbox.path("secmpi-bench").join(name)).unwrap();
    let report: serde_json::Value = serde_json::from_str(&file("bench.json")).unwrap();
    let count = |link| report["results"].as_array().unwrap().iter().filter(|series| series["link"] == link).count();
    assert_eq!(["kitten-mailbox", "kitten-ring", "linux-mailbox", "linux-ring"].map(count), [9, 4, 9, 4]);
    assert!(
        ["latency.svg", "bandwidth.svg", "noise.svg", "kernels.svg"]
            .map(file)
            .iter()
            .all(|svg| svg.contains("EMULATED"))
    );
    sandbox.assert_nothing_left();
}

#[test]
fn the_ring_keeps_order_and_a_lying_primary_moves_no_copy_out_of_bounds() {
    let sandbox = Sandbox::new();
    let mut compiler = sandbox.command("cc");
    compiler.words("-std=c11 -O2 -Wall -Wextra -Werror -o ring").arg(repository("tests/arm/ring.c")).run().succeeds();
    sandbox.command(sandbox.path("ring")).run().succeeds().prints("the ring holds");
}

#[test]
fn the_benchmark_asks_for_both_binaries_and_takes_no_links() {
    let sandbox = Sandbox::new();
    sandbox.secmpi("bench --arm").run().fails().says("--hafnium or HAFNIUM_IMAGE");
    sandbox.secmpi("bench --arm --hafnium /bin/sh --kitten absent").run().fails().says("absent is not a file");
    sandbox.secmpi("bench --arm --links tcp").run().fails().says("cannot be used with");
}

#[test]
fn bad_descriptions_and_binaries_are_refused_before_anything_is_made() {
    let sandbox = Sandbox::new();
    let up = |words| sandbox.secmpi(&format!("vm up --platform hafnium --nodes 2 --cluster c {words}")).run();
    up("").fails().says("--hafnium or HAFNIUM_IMAGE");
    sandbox.write("flat.bin", [&[0; 56][..], b"ARM\x64"].concat());
    up("--hafnium /bin/sh --kitten flat.bin").fails().says("/bin/sh: this is not a flat arm64 image");
    up("--hafnium flat.bin --kitten flat.bin").fails().says("lacks secmpi's drivers");
    let vms = "vm = [{ name = 'a', memory_mib = 200 }, { name = 'b', memory_mib = 200 }]";
    sandbox.write("node.toml", format!("version = 1\nmemory_mib = 512\n{vms}"));
    up("--hafnium flat.bin --kitten flat.bin --description node.toml").fails().says("VM b would overlap the primary");
    sandbox.write("node.toml", "version = 1\nmemory_mib = 512\nprimary = 'plan9'");
    up("--hafnium flat.bin --kitten flat.bin --description node.toml").fails().says("expected `kitten` or `linux`");
    assert!(!sandbox.path("c").exists());
}
