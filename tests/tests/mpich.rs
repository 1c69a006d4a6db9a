//! MPICH's `mpiexec`, with its own options: over sectcp with the UCX module, and over the private network with OFI.

use secmpi_tests::{Mpi, Outcome, Run, Sandbox, assert_secret};

fn run(sandbox: &Sandbox, mpich: &Mpi, words: &str) -> Outcome {
    sandbox.secmpi("run --local 2 --capture link.pcap --mpirun").arg(mpich.tool("mpiexec")).words(words).run()
}

/// Returns how the ring ended.
fn results_are_right_and_secret(module: &str) -> Option<Outcome> {
    let (mpich, sandbox) = (Mpi::mpich()?, Sandbox::unprivileged());
    ["ring.c", "alltoall.c"].iter().for_each(|source| sandbox.add_program(&mpich, source));
    let flags = format!("-genv MPIR_CVAR_CH4_NETMOD {module} -genv SECRET MARKER-env. -n 4 -ppn 2");
    run(&sandbox, &mpich, &format!("{flags} ./alltoall")).succeeds().prints("ok: 4 ranks on 2 hosts");
    let outcome = run(&sandbox, &mpich, &format!("{flags} ./ring MARKER-argv."));
    outcome.succeeds().prints("ring ok: 4 ranks on 2 hosts");
    assert_secret(&std::fs::read(sandbox.path("link.pcap")).unwrap(), 8 << 20);
    sandbox.assert_nothing_left();
    Some(outcome)
}

#[test]
fn the_ucx_module_runs_over_sectcp() {
    let Some(outcome) = results_are_right_and_secret("ucx") else { return };
    outcome.lacks("slow path").check(outcome.bytes_by_sectcp() >= 8 << 20, "the ring's bytes on sectcp");
}

#[test]
fn the_ofi_module_runs_over_the_private_network() {
    let Some(outcome) = results_are_right_and_secret("ofi") else { return };
    // The test of the UCX module follows this advice.
    outcome.says("through libfabric").says("-genv MPIR_CVAR_CH4_NETMOD ucx");
    outcome.says("4 ranks did not use sectcp").check(outcome.bytes_by_sectcp() == 0, "no bytes on sectcp");
}

#[test]
fn hydras_options_work_and_a_failed_rank_fails_the_job() {
    let Some(mpich) = Mpi::mpich() else { return };
    let sandbox = Sandbox::new();
    sandbox.script("rank", "echo $(hostname) $WORD; [ $PMI_RANK != 1 ] || exit $1");
    run(&sandbox, &mpich, "-l -env WORD w -n 2 ./rank 0").succeeds().prints("[0] node0 w").prints("[1] node1 w");
    run(&sandbox, &mpich, "-n 1 -hosts node1 ./rank 0").succeeds().prints("node1");
    run(&sandbox, &mpich, "-n 2 ./rank 7").exits(7);
    sandbox.script("lose", "[ $PMI_RANK != 0 ] || kill -KILL $$");
    run(&sandbox, &mpich, "-n 2 -disable-auto-cleanup ./lose").fails();
    run(&sandbox, &mpich, "-n 2 -launcher ssh -genvnone ./rank 0").succeeds().prints("node1");
}
