//! The plug-in as UCX sees it.

use std::process::Command;

use secmpi_tests::{Lab, Mpi, Outcome, Run, Sandbox, built, repository, skip, which};

const PLUG_IN: &str = "lib/secmpi/libuct_sectcp.so";

/// Runs one case of `tests/ucx/transport.c` as the only rank of a job, after the words in `before`.
fn case(before: &str, name: &str) -> Outcome {
    let sandbox = Sandbox::new();
    let mut compiler = sandbox.command("cc");
    compiler
        .arg(repository("tests/ucx/transport.c"))
        .words("-std=gnu11 -Wall -Wextra -Werror -o transport -luct -lucs");
    compiler.run().succeeds();
    sandbox.secmpi(&format!("run --local 1 -np 1 {before} ./transport eth0 {name}")).run()
}

#[test]
fn every_advertised_operation_works() {
    case("", "operations").succeeds().prints("operations ok").prints("invalid length 2049: the limit is 2048");
}

#[test]
fn so_it_does_with_sealing_threads_and_keys_that_change_often() {
    case("-x UCX_SECTCP_THREADS=2 -x UCX_SECTCP_RATCHET=500k", "operations").succeeds().prints("operations ok");
}

#[test]
fn valgrind_finds_no_bad_access() {
    if which("valgrind").is_none() {
        return skip("valgrind is not installed");
    }
    case("valgrind -q --error-exitcode=9 --undef-value-errors=no", "operations").succeeds().prints("operations ok");
}

#[test]
fn plain_tcp_connection_managers_and_addresses_outside_the_job_are_refused() {
    case("", "refusals").succeeds().prints("refusals ok");
}

#[test]
fn a_killed_peer_ends_the_job_or_if_asked_fails_its_operations() {
    case("", "killed").fails().says("the stream ended without its closing record").lacks("killed ok");
    case("-x UCX_SECTCP_END_JOB=n", "killed").succeeds().prints("killed ok");
}

#[test]
fn a_bad_setting_is_named() {
    case("-x UCX_SECTCP_RECORD_SIZE=1m", "operations").fails().says("UCX_SECTCP_RECORD_SIZE must be 1K to 256K");
    case("-x UCX_NET_DEVICES=mlx5_0:1", "operations").fails().says("unset it, or name one of: eth0");
    case("-x UCX_NET_DEVICES=eth0 -x UCX_SECTCP_RECORD_SIZE=256K", "operations").succeeds().prints("operations ok");
}

#[test]
fn long_messages_are_striped_over_several_connections() {
    let sandbox = Sandbox::new().with_program("correctness.c");
    sandbox
        .secmpi("run --local 2 -np 2 -x UCX_SECTCP_CONNECTIONS=2 ./correctness")
        .run()
        .succeeds()
        .prints("correctness ok");
}

#[test]
fn a_burst_of_short_sends_arrives_while_its_sender_computes() {
    let sandbox = Sandbox::new().with_program("burst.c");
    sandbox.secmpi("run --local 2 -np 2 ./burst").run().succeeds().prints("burst ok: 2 ranks on 2 hosts");
}

/// Ranks 0 and 2 share a node. Rank 1 is on the other, and moves 100 MB to and from them.
#[test]
fn tcp_serves_only_ranks_that_lack_sectcp() {
    for mpi in [Some(Mpi::system()), Mpi::version_5()].into_iter().flatten() {
        let sandbox = Sandbox::new();
        sandbox.add_program(&mpi, "correctness.c");
        sandbox.script("rank", "[ $OMPI_COMM_WORLD_RANK = $1 ] && export UCX_SECTCP_CONNECTIONS=0\nexec ./correctness");
        let bytes = |lacking: &str| {
            let mut secmpi = sandbox.secmpi("run --local 2 --mpirun");
            secmpi.arg(mpi.tool("mpirun")).words("-np 3 --map-by node --oversubscribe -x UCX_NET_DEVICES=eth0 ./rank");
            let outcome = secmpi.arg(lacking).run();
            outcome.succeeds().prints("correctness ok: 3 ranks on 2 hosts");
            [" encrypted by sectcp", " by the private network"].map(|path| outcome.size_before(path) >> 20)
        };
        // In whole MiB, of which the launchers' own messages are less than one.
        assert!(matches!(bytes("none"), [(10..), 0]));
        assert!(matches!(bytes("2"), [(10..), (10..)]));
    }
}

/// No rank closes its interface here, so none has a chance to report.
#[test]
fn the_bytes_of_ranks_that_are_killed_are_counted() {
    const MESSAGE: usize = 3_000_000;
    let sandbox = Sandbox::new();
    let source = format!(
        "#include <mpi.h>
         #include <signal.h>
         static char message[{MESSAGE}];
         int main(void) {{
             int rank;
             MPI_Init(0, 0);
             MPI_Comm_rank(MPI_COMM_WORLD, &rank);
             if (rank == 0) {{
                 MPI_Send(message, sizeof message, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
                 MPI_Recv(0, 0, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
                 raise(SIGKILL);
             }}
             MPI_Recv(message, sizeof message, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
             MPI_Send(0, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
             MPI_Recv(0, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
         }}"
    );
    sandbox.write("killed.c", source);
    sandbox.command(Mpi::system().tool("mpicc")).words("-o killed killed.c").run().succeeds();

    let outcome = sandbox.secmpi("run --local 2 --receipt job.json -np 2 ./killed").run();
    outcome.fails().says("2.9 MiB encrypted by sectcp");
    // The last line is rounded, and the receipt is exact.
    let receipt: serde_json::Value = serde_json::from_slice(&std::fs::read(sandbox.path("job.json")).unwrap()).unwrap();
    let counted = receipt["bytes_encrypted"].as_u64().unwrap() as usize;
    // The records' headers and UCX's own messages add far less than one percent.
    outcome.check((MESSAGE..MESSAGE + MESSAGE / 100).contains(&counted), "the message's bytes, counted once");
}

#[test]
fn a_lack_of_locked_memory_is_named() {
    let sandbox = Sandbox::unprivileged().with_program("alltoall.c");
    // Enough for the node's key and the self-test, and not for the keys of eleven connections.
    sandbox.script("rank", "ulimit -l $1; exec ./alltoall");
    let run = |limit| sandbox.secmpi("run --local 12 -np 12 --suite aes-256-gcm ./rank").arg(limit).run();
    run("24").fails().says("cannot lock memory for keys").says("`ulimit -l` shows to 8192");
    run("8192").succeeds().prints("alltoall ok");
}

#[test]
fn without_a_roster_mpi_init_fails() {
    let sandbox = Sandbox::new().with_program("correctness.c");
    let mut mpirun = sandbox.command("mpirun");
    mpirun.words("--allow-run-as-root --oversubscribe -np 2 --mca pml ucx");
    mpirun.words("--mca opal_common_ucx_tls any --mca opal_common_ucx_devices any -x");
    mpirun.arg(format!("LD_PRELOAD={}", built(PLUG_IN).display())).arg("./correctness");
    mpirun.run().fails().says("so it has no roster of peers; start it with `secmpi run`").lacks("correctness ok");
    sandbox.secmpi("run --local 1 -np 2 --oversubscribe ./correctness").run().succeeds().prints("correctness ok");
}

#[test]
fn the_plug_in_exports_only_its_entry_points() {
    let symbols = Command::new("nm").words("--dynamic --defined-only --just-symbols").arg(built(PLUG_IN)).run().stdout;
    let expected = "ucs_get_system_id ucs_module_global_init uct_cm_open uct_component_query uct_query_components";
    assert_eq!(symbols.split_whitespace().collect::<Vec<_>>().join(" "), expected);
}

/// A container's image has no more than these.
#[test]
fn the_plug_in_needs_only_the_c_library() {
    let headers = Command::new("objdump").arg("-p").arg(built(PLUG_IN)).run().stdout;
    let needed: Vec<_> = headers.lines().filter_map(|line| Some(line.trim().strip_prefix("NEEDED")?.trim())).collect();
    let is_basic = |name: &&str| ["libc.so", "libgcc_s.so", "ld-linux"].iter().any(|basic| name.starts_with(basic));
    assert!(!needed.is_empty() && needed.iter().all(is_basic), "{needed:?}");
}

#[test]
#[ignore = "needs a second build of the transport: run `make test-wolfssl`"]
fn wolfcrypt_talks_to_the_default_build() {
    let sandbox = Sandbox::new().with_program("correctness.c");
    let (tree, wolfcrypt) = (built(""), built("tests/wolfssl/libuct_sectcp.so"));
    let (tree, wolfcrypt) = (tree.display(), wolfcrypt.display());
    let copy = format!("mkdir other && cp -a {tree}/bin {tree}/lib other && cp {wolfcrypt} other/{PLUG_IN}");
    sandbox.command("sh").args(["-c", &copy]).run().succeeds();
    let choose = format!("[ $(hostname) = node1 ] && exec {}/bin/secmpi-agent \"$@\"", sandbox.path("other").display());
    let agent = sandbox.script("agent", &format!("{choose}\nexec {tree}/bin/secmpi-agent \"$@\""));
    sandbox.script("rank", "echo $(hostname) $(grep -c -m1 libwolfssl /proc/self/maps)\nexec ./correctness");
    let lab = Lab::new(sandbox, 2);
    let mut job = lab.secmpi("run", "node0:1,node1:1");
    job.arg("--agent").arg(agent).words("--suite aes-256-gcm ./rank");
    job.run().succeeds().prints("node0 0").prints("node1 1").prints("correctness ok: 2 ranks on 2 hosts");
}
