//! Ranks in containers use sectcp. Those that cannot load it still run, over the private network.

use std::collections::BTreeSet;
use std::process::Command;

use secmpi_tests::{Outcome, Run, Sandbox, assert_secret, built, optional, repository};

const RUN: &str = "run --local 2 --capture link.pcap";
/// Two ranks on each node, so that shared memory is used too.
const FOUR: &str = "-np 4 --oversubscribe --map-by ppr:2:node";
/// Two of the ring's messages cross the link.
const PAYLOAD: usize = 8 << 20;
const BWRAP: &str = "bwrap --unshare-user --dev-bind / /";

fn with_ring() -> Sandbox {
    Sandbox::unprivileged().with_program("ring.c")
}

#[track_caller]
fn run_secretly(sandbox: &Sandbox, secmpi: &mut Command) -> Outcome {
    let outcome = secmpi.run();
    outcome.succeeds();
    assert_secret(&std::fs::read(sandbox.path("link.pcap")).unwrap(), PAYLOAD);
    outcome
}

#[track_caller]
fn assert_fast(outcome: &Outcome) {
    outcome.prints("ring ok: 4 ranks on 2 hosts").lacks("slow path").lacks("UCX  ERROR").lacks("ld.so");
    outcome.check(outcome.bytes_by_sectcp() >= PAYLOAD, "the ring's bytes on sectcp");
}

#[test]
fn apptainer_runs_over_sectcp() {
    let Some(bin) = optional("SECMPI_TEST_APPTAINER", "Apptainer") else { return };
    let sandbox = with_ring();
    let path = format!("{}:/usr/bin:/bin:/usr/sbin", bin.display());
    // The image borrows the node's /usr, as those do that use the site's MPI.
    let build = "mkdir -p root/usr root/etc/alternatives; cp -P /bin /lib /lib64 root; cp /etc/ld.so.cache root/etc
        apptainer build app.sif root";
    sandbox.command("sh").args(["-ec", build]).env("PATH", &path).run().succeeds();
    let mut secmpi = sandbox.secmpi(&format!("{RUN} {FOUR} apptainer exec -B /usr,/etc/alternatives app.sif ./ring"));
    assert_fast(&run_secretly(&sandbox, secmpi.env("PATH", &path)));
    sandbox.assert_nothing_left();
}

#[test]
fn bubblewrap_runs_over_sectcp_and_ranks_of_a_node_share_memory() {
    let sandbox = with_ring();
    for namespaces in ["", "--unshare-pid --proc /proc"] {
        let outcome = run_secretly(&sandbox, &mut sandbox.secmpi(&format!("{RUN} {FOUR} {BWRAP} {namespaces} ./ring")));
        assert_fast(&outcome);
        let within = format!("run --local 1 -np 2 --oversubscribe -x RING_BYTES=4000 {BWRAP} {namespaces} ./ring");
        let outcome = sandbox.secmpi(&within).run();
        outcome.succeeds().lacks("slow path").check(outcome.bytes_by_sectcp() < 4000, "the messages in shared memory");
    }
}

#[test]
fn ucx_copies_between_processes_only_outside_containers() {
    let sandbox = Sandbox::new();
    let transports = |before: &str| {
        let probe = format!("run --local 1 {before} ucx_info -p -u t");
        let outcome = sandbox.secmpi(&probe).run();
        outcome.succeeds().prints("posix/memory").lacks("WARN").stdout.contains("cma/memory")
    };
    let settings = ["", "-x UCX_TLS=sectcp", "-x UCX_TLS=^cma", BWRAP, &format!("-x UCX_TLS=all {BWRAP}")];
    assert_eq!(settings.map(transports), [true, true, false, false, false]);
}

#[test]
fn ranks_whose_container_hides_sectcp_take_the_slow_path() {
    let sandbox = with_ring();
    let hide = format!("{BWRAP} --tmpfs /dev/shm");
    let outcome = run_secretly(&sandbox, &mut sandbox.secmpi(&format!("{RUN} {FOUR} {hide} ./ring")));
    outcome.prints("ring ok: 4 ranks on 2 hosts").says("4 ranks did not use sectcp").says("slow path");
}

#[test]
fn a_rank_that_cannot_load_sectcp_talks_to_those_that_can() {
    let sandbox = with_ring();
    let spoil = "--ro-bind /dev/null ${SECMPI_AGENT_SOCKET%/*}/libuct_sectcp.so.real";
    sandbox.script("one", &format!("[ $OMPI_COMM_WORLD_RANK = 1 ] || exec ./ring; exec {BWRAP} {spoil} ./ring"));
    let outcome = run_secretly(&sandbox, &mut sandbox.secmpi(&format!("{RUN} {FOUR} ./one")));
    outcome.prints("ring ok: 4 ranks on 2 hosts").says("1 rank did not use sectcp").lacks("ld.so");
}

#[test]
fn a_static_ucx_takes_the_slow_path() {
    let sandbox = Sandbox::new();
    let libraries =
        "-Wl,-u,ucp_global_init,-u,uct_init,-u,ucs_init -l:libucp.a -l:libuct.a -l:libucs.a -l:libucm.a -lnuma -lm";
    sandbox.command("cc").arg(repository("tests/mpi/ucp.c")).words("-o ucp").words(libraries).run().succeeds();
    let outcome = run_secretly(&sandbox, &mut sandbox.secmpi(&format!("{RUN} ./ucp")));
    outcome.prints("ucp ok: rank 0").prints("ucp ok: rank 1").says("2 ranks did not use sectcp");
}

#[test]
fn an_addresssanitizer_build_runs_over_sectcp() {
    let sandbox = Sandbox::new();
    sandbox.command("mpicc").arg(repository("tests/mpi/ring.c")).words("-fsanitize=address -o ring").run().succeeds();
    // Open MPI leaks.
    assert_fast(&run_secretly(
        &sandbox,
        &mut sandbox.secmpi(&format!("{RUN} {FOUR} -x ASAN_OPTIONS=detect_leaks=0 ./ring")),
    ));
}

#[test]
fn another_c_library_or_a_missing_library_does_not_stop_a_program() {
    let sandbox = Sandbox::new();
    let source = r#"#include <stdio.h>
        #include <stdlib.h>
        int main(void) { printf("rank %s runs\n", getenv("OMPI_COMM_WORLD_RANK")); return !fopen("hello.c", "r"); }"#;
    sandbox.write("hello.c", source);
    for compiler in ["cc", "musl-gcc"] {
        sandbox.command(compiler).words("hello.c -o hello").run().succeeds();
        let only_libc = "$(ldd ./hello 2>/dev/null | grep -o '/[^ ]*' | sed 's/.*/--ro-bind & &/')";
        let container = format!("bwrap --unshare-user --bind /dev/shm /dev/shm --bind $PWD $PWD {only_libc}");
        let container = if compiler == "cc" { container.as_str() } else { "" };
        sandbox.script("contained", &format!("exec {container} ./hello"));
        sandbox.secmpi("run --local 1 ./contained").run().succeeds().prints("rank 0 runs").lacks("ld.so");
    }
}

#[test]
fn each_shim_exports_what_its_library_does() {
    let sandbox = Sandbox::new();
    let exports = |library: &std::path::Path| -> BTreeSet<String> {
        let listing = sandbox.command("nm").words("-D --defined-only --just-symbols").arg(library).run();
        // UCX calls the first only in a plug-in that it opened itself. The others are the shim's own.
        let unpaired = [
            "ucs_module_global_init",
            "__asan_default_options",
            "ucs_socket_max_conn",
            "PMIx_Abort",
            "PMIx_Info_create",
            "MPI_File_open",
            "PMPI_File_open",
        ];
        listing.succeeds().stdout.lines().filter(|name| !unpaired.contains(name)).map(String::from).collect()
    };
    for (name, shim) in [("libsecmpi_guard.so", secmpi_shim::GUARD), ("libuct_sectcp.so", secmpi_shim::SECTCP)] {
        let real = exports(&built("lib/secmpi").join(name));
        assert_eq!(exports(&sandbox.write(name, shim)), real, "mend the list in enclave-guest/shim/src/library.rs");
    }
}
