//! What happens when a job's processes, or its installation, lack the preloads or defy the settings.

use secmpi_tests::{Lab, Mpi, Run, Sandbox};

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
fn a_rank_that_sheds_the_preloads_takes_the_slow_path() {
    let sandbox = Sandbox::new().with_program("alltoall.c");
    // `system` starts its shell from within the C library, where the guard cannot repair the environment.
    let source = r#"#include <stdlib.h>
        int main(void) { unsetenv("LD_PRELOAD"); return system("./alltoall") != 0; }"#;
    sandbox.command("cc").arg(sandbox.write("shed.c", source)).words("-o shed").run().succeeds();
    sandbox.secmpi("run --local 2 ./shed").run().succeeds().prints("on 2 hosts").says("2 ranks did not use sectcp");
}

fn an_override_file_and_an_unguarded_mpirun_open_no_clear_path(mpi: &Mpi) {
    let sandbox = Sandbox::new();
    sandbox.add_program(mpi, "alltoall.c");
    sandbox.write(
        "etc/openmpi-mca-params-override.conf",
        "pml = ob1\nbtl = tcp,self\nplm = isolated\nmpi_yield_when_idle = 1\n",
    );
    let shell = |script: &str| {
        let mut secmpi = sandbox.secmpi("shell --local 2 --mpirun");
        secmpi.arg(mpi.tool("mpirun")).args(["-c", script]).env("OPAL_SYSCONFDIR", sandbox.path("etc")).run()
    };
    let outcome =
        shell("mpirun ./alltoall && ompi_info --param mpi all --level 9 --parsable | grep yield_when_idle:value");
    outcome.succeeds().prints("on 2 hosts").prints("value:true").lacks(" 0 bytes encrypted");

    std::fs::remove_file(sandbox.path("etc/openmpi-mca-params-override.conf")).unwrap();
    let source = r#"#include <stdlib.h>
        int main(void) { unsetenv("LD_PRELOAD"); return system("mpirun --allow-run-as-root -np 1 touch ran") != 0; }"#;
    sandbox.command("cc").arg(sandbox.write("shed.c", source)).words("-o shed").run().succeeds();
    shell("./shed").fails().says("secmpi_guard_is_not_preloaded");
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn an_override_file_and_an_unguarded_mpirun_open_no_clear_path_under_open_mpi_4() {
    an_override_file_and_an_unguarded_mpirun_open_no_clear_path(&Mpi::system());
}

#[test]
fn an_override_file_and_an_unguarded_mpirun_open_no_clear_path_under_open_mpi_5() {
    let Some(mpi) = Mpi::version_5() else { return };
    an_override_file_and_an_unguarded_mpirun_open_no_clear_path(&mpi);
}

#[test]
fn background_processes_neither_outlive_the_job_nor_hold_it_up() {
    let lab = Lab::new(Sandbox::new(), 1);
    let script = "bash -c '(ulimit -x 100; exec setsid sleep 600) &'; yes & sleep 0.2; exit 4";
    let slow_reader = "while test $(head -c 500000 | wc -c) != 0; do sleep 0.1; done";
    let secmpi = r#"secmpi shell --host node0 --rsh ./rsh --policy unattested.toml -c "$0""#;
    lab.sandbox
        .command("bash")
        .args(["-o", "pipefail", "-c", &format!("{secmpi} | {slow_reader}"), script])
        .run()
        .exits(4);
    lab.assert_nothing_left();
}

#[test]
fn a_host_outside_the_job_is_refused() {
    let sandbox = Sandbox::new();
    let script = "mpirun --host stranger true";
    let outcome = sandbox.secmpi("shell --local 1 -c").arg(script).run();
    outcome.fails().says("stranger is not a node of this job");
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

#[test]
fn mpirun_does_not_start_without_the_guards_settings() {
    // The job cannot delete the settings, so a container covers them with a socket, which does not open.
    let script = "bwrap --unshare-user --dev-bind / / --ro-bind $SECMPI_AGENT_SOCKET ${SECMPI_AGENT_SOCKET%/*}/guard \
                  mpirun echo unguarded";
    let sandbox = Sandbox::new();
    let outcome = sandbox.secmpi("shell --local 1").args(["-c", script]).run();
    outcome
        .fails()
        .says("mpirun would run without its settings")
        .check(!outcome.stdout.contains("unguarded"), "no output");
}

#[test]
fn collectives_that_would_go_round_ucx_cannot_be_turned_on() {
    let names =
        ["coll_fca", "scoll_fca", "coll_hcoll", "coll_ucc", "scoll_ucc"].map(|name| format!("OMPI_MCA_{name}_enable"));
    let sandbox = Sandbox::new();
    let mut secmpi = sandbox.secmpi("run --local 1 --mca coll_fca_enable 1 printenv");
    let outcome = secmpi.args(&names).envs(names.iter().map(|name| (name, "1"))).run();
    outcome.succeeds().check(outcome.stdout == "0\n".repeat(names.len()), "all of them off");
}

#[test]
fn a_hostfile_with_users_works_in_a_shell() {
    let sandbox = Sandbox::new();
    sandbox.write("hosts", "ada@node0 slots=1\nada@node1 slots=1\n");
    sandbox.secmpi("shell --local 2 -c").arg("mpirun --hostfile hosts hostname").run().succeeds().prints("node1");
}
