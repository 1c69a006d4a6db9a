//! What happens when a job's processes, or its installation, lack the preloads or defy the settings.

use secmpi_tests::{Mpi, Run, Sandbox};

fn the_daemons_settings_cannot_be_changed(mpi: &Mpi) {
    let sandbox = Sandbox::new();
    sandbox.add_program(mpi, "alltoall.c");
    let flags = "--mca plm_rsh_agent false --mca plm_rsh_args -x --mca routed binomial --mca oob_tcp_if_include eth0 \
        --mca ompi_pml ob1 --mca ompi_btl tcp,self ./alltoall";
    let outcome = sandbox.secmpi("run --local 3 --mpirun").arg(mpi.tool("mpirun")).words(flags).run();
    outcome.succeeds().prints("3 ranks on 3 hosts").lacks(" 0 bytes encrypted");
}

#[test]
fn the_daemons_settings_cannot_be_changed_under_open_mpi_4() {
    the_daemons_settings_cannot_be_changed(&Mpi::system());
}

#[test]
fn the_daemons_settings_cannot_be_changed_under_open_mpi_5() {
    let Some(mpi) = Mpi::version_5() else { return };
    the_daemons_settings_cannot_be_changed(&mpi);
}

#[test]
fn a_rank_that_sheds_the_preloads_cannot_join_the_job() {
    let sandbox = Sandbox::new().with_program("alltoall.c");
    // `system` starts its shell from within the C library, where the guard cannot repair the environment.
    let source = r#"#include <stdlib.h>
        int main(void) { unsetenv("LD_PRELOAD"); return system("./alltoall") != 0; }"#;
    sandbox.command("cc").arg(sandbox.write("shed.c", source)).words("-o shed").run().succeeds();
    sandbox.secmpi("run --local 2 ./shed").run().fails().says("MPI_Init").lacks("on 2 hosts");
}

#[test]
fn a_host_outside_the_job_and_mpichs_launcher_are_refused() {
    let sandbox = Sandbox::new();
    let script = "mpirun --host stranger true; cp /bin/echo mpiexec.hydra && ./mpiexec.hydra ran";
    let outcome = sandbox.secmpi("shell --local 1 -c").arg(script).run();
    outcome.fails().says("stranger is not a node of this job").says("MPICH's launcher").lacks("ran\n");
}

#[test]
fn a_transport_that_the_loader_would_skip_stops_the_job() {
    let sandbox = Sandbox::new();
    let parts = ["bin", "lib", "libexec"].map(|part| sandbox.installed(part));
    sandbox.command("cp").arg("-r").args(parts).arg(".").run().succeeds();
    sandbox.write("lib/secmpi/libuct_sectcp.so", "damaged");
    let outcome = sandbox.command(sandbox.path("bin/secmpi")).words("run --local 1 touch ran").run();
    outcome.fails().says("cannot preload").says("libuct_sectcp.so");
    assert!(!sandbox.path("ran").exists());
}
