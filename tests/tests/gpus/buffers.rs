//! MPI calls on device memory. The stand-in's faults when the processor touches it, so a job whose cipher was given a
//! device pointer would crash.

use std::path::Path;
use std::process::Command;

use regex::Regex;
use secmpi_tests::{Lab, Mpi, Outcome, Run, Sandbox, assert_secret, markers};

use crate::stand_in;

/// The sum of the program's three lengths. Each rank sends this much in a point-to-point operation.
const BYTES_PER_RANK: usize = 128 + (256 << 10) + (3 << 20) + 128;
const MARKERS: [&str; 3] = ["long", "medium", "short"];
const SEGMENTATION_FAULT: i32 = 128 + libc::SIGSEGV;

/// conda-forge's Open MPI leaves its support for CUDA off.
const WITH_CUDA: &str = "--mca opal_cuda_support 1";
/// Stock Open MPI takes UCX only on a fast network, unless it is told to.
const OVER_UCX: &str = "--mca pml ucx --mca osc ucx --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any";
const ONE_RANK_A_NODE: &str = "-np 2 --map-by node";
const ALWAYS_EAGER: &str = "-x UCX_RNDV_THRESH=inf";
const ALWAYS_RENDEZVOUS: &str = "-x UCX_RNDV_THRESH=1";

/// The bytes that UCX had the driver copy, in all ranks together.
#[derive(Debug, PartialEq)]
struct Copies {
    to_host: usize,
    to_device: usize,
    within_a_node: usize,
    between_nodes: usize,
}

impl Copies {
    #[track_caller]
    fn of(outcome: &Outcome) -> Self {
        let line = r"UCX copied (\d+) bytes to the host, (\d+) to the GPU, (\d+) within a node, (\d+) between nodes";
        outcome.succeeds().says("UCX copied");
        let (_, numbers) = Regex::new(line).unwrap().captures(&outcome.stderr).unwrap().extract();
        let [to_host, to_device, within_a_node, between_nodes] = numbers.map(|number| number.parse().unwrap());
        Self { to_host, to_device, within_a_node, between_nodes }
    }
}

/// Conda-forge's Open MPI 5, with a stand-in GPU on each of two nodes.
struct Site {
    mpi: Mpi,
    stand_in: &'static Path,
}

impl Site {
    fn new() -> Option<Self> {
        let mpi = Mpi::version_5()?;
        let stand_in = stand_in::directory(&mpi);
        Some(Self { mpi, stand_in })
    }

    fn run(&self, launcher: &mut Command, flags: &str, arguments: &str) -> Outcome {
        launcher.words(WITH_CUDA).words(flags).arg("-x").arg(format!("LD_LIBRARY_PATH={}", self.stand_in.display()));
        launcher.arg(self.stand_in.join("buffers")).words(arguments).run()
    }

    /// Returns how the job ended, and every packet between its nodes.
    fn secmpi(&self, flags: &str, arguments: &str) -> (Outcome, Vec<u8>) {
        let sandbox = Sandbox::new();
        let mut secmpi = sandbox.secmpi("run --local 2 --capture link.pcap --mpirun");
        let outcome = self.run(secmpi.arg(self.mpi.tool("mpirun")), flags, arguments);
        (outcome, std::fs::read(sandbox.path("link.pcap")).unwrap_or_default())
    }

    fn mpirun(&self, flags: &str, arguments: &str) -> Outcome {
        self.mpirun_in(&Lab::new(Sandbox::new(), 2), flags, arguments)
    }

    /// Runs stock mpirun. A lab serves for one run.
    fn mpirun_in(&self, lab: &Lab, flags: &str, arguments: &str) -> Outcome {
        // UCX takes hosts with one boot ID for one machine.
        let own_boot_id = "cd /proc/sys/kernel/random; cat uuid >/dev/shm/id; mount -n --bind /dev/shm/id boot_id";
        lab.admin(1, own_boot_id);
        // One host cannot enter another, so the remote shell hands its command over through a named pipe.
        lab.admin(0, "mkfifo commands");
        let relay = lab.sandbox.script("relay", "shift; echo \"$@\" >commands");
        let _remote = lab.command(1, "sh").args(["-c", "sh <commands"]).start();

        let mut mpirun = lab.command(0, self.mpi.tool("mpirun"));
        mpirun.env("PRTE_MCA_plm_ssh_agent", relay).words("--allow-run-as-root --host node0:2,node1:2");
        // The hosts share their processors.
        mpirun.words("--bind-to none --mca mpi_yield_when_idle 1").words(OVER_UCX);
        self.run(&mut mpirun, flags, arguments)
    }
}

#[test]
fn the_processor_faults_on_the_stand_ins_device_memory() {
    let Some(site) = Site::new() else { return };
    let sandbox = Sandbox::new();
    let mut program = sandbox.command(site.stand_in.join("buffers"));
    program.env("LD_LIBRARY_PATH", site.stand_in).arg("touch").run().exits(SEGMENTATION_FAULT);

    // Without its CUDA transports, UCX takes a device pointer for an ordinary one. That does not pass unnoticed.
    let (outcome, _) = site.secmpi(&format!("{ONE_RANK_A_NODE} -x UCX_TLS=^cuda"), "device sendrecv");
    outcome.fails().says("Segmentation fault").lacks("buffers ok");
}

#[test]
fn a_capture_of_stock_mpirun_shows_the_device_buffers() {
    let Some(site) = Site::new() else { return };
    let lab = Lab::captured(Sandbox::new(), 2);
    site.mpirun_in(&lab, ONE_RANK_A_NODE, "device sendrecv").succeeds();
    let in_clear = markers(&lab.into_capture());
    assert!(MARKERS.iter().all(|marker| in_clear.contains(&marker.to_string())), "{in_clear:?}");
}

#[test]
fn every_operation_gives_what_stock_mpirun_gives_and_nothing_crosses_in_clear() {
    let Some(site) = Site::new() else { return };
    let on_host = site.mpirun("-np 4", "host");
    on_host.succeeds().prints("allreduce").prints("buffers ok: 4 ranks on 2 hosts");
    let stock = site.mpirun("-np 4", "device");
    assert_eq!(stock.succeeds().stdout, on_host.stdout);

    let (ours, capture) = site.secmpi("-np 4", "device");
    assert_eq!(ours.succeeds().stdout, stock.stdout);
    // Each line but the last is an operation, which moves at least half a rank's bytes between the nodes.
    let payload = (ours.stdout.lines().count() - 1) * BYTES_PER_RANK / 2;
    assert_secret(&capture, payload);
    assert!(ours.bytes_by_sectcp() > payload, "{ours}");
    assert!(Copies::of(&ours).within_a_node > 0, "ranks of one node should copy from GPU to GPU\n{ours}");
}

#[test]
fn both_protocols_stage_every_byte_through_the_host_even_where_nvlink_joins_the_nodes() {
    let Some(site) = Site::new() else { return };
    let with_nvlink = format!("{ONE_RANK_A_NODE} -x STAND_IN_NVLINK=1 -x UCX_CUDA_IPC_ENABLE_MNNVL=y");
    let stock = site.mpirun(&with_nvlink, "device sendrecv");
    assert!(Copies::of(&stock).between_nodes > BYTES_PER_RANK, "stock UCX should use NVLink\n{stock}");

    for protocol in [ALWAYS_EAGER, ALWAYS_RENDEZVOUS] {
        let (ours, capture) = site.secmpi(&format!("{with_nvlink} {protocol}"), "device sendrecv");
        let payload = 2 * BYTES_PER_RANK;
        let staged = Copies { to_host: payload, to_device: payload, within_a_node: 0, between_nodes: 0 };
        assert_eq!(Copies::of(&ours), staged, "{ours}");
        assert_eq!(ours.stdout, stock.stdout);
        // The last line rounds its count.
        assert!(ours.bytes_by_sectcp() > payload - payload / 50, "{ours}");
        assert_secret(&capture, payload);
    }
}
