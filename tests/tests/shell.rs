//! `secmpi shell`: a plain mpirun reaches every node.

use secmpi_tests::{Lab, Run, Sandbox};

#[test]
fn mpirun_works_again_and_again_and_from_scripts() {
    let sandbox = Sandbox::unprivileged().with_program("alltoall.c");
    sandbox.script("own-script", "mpirun -np 4 -x UCX_TLS=sectcp ./alltoall");
    let outcome =
        sandbox.secmpi("shell --local 2 -c").arg("./own-script; mpirun -np 2 false; ./own-script; exit 5").run();
    outcome.exits(5).check(outcome.stdout.matches("alltoall ok: 4 ranks on 2 hosts").count() == 2, "two runs");
    sandbox.assert_nothing_left();
}

#[test]
fn a_bare_mpirun_fills_the_slots() {
    let lab = Lab::new(Sandbox::new().with_program("alltoall.c"), 2);
    let outcome = lab.secmpi("shell", "node0:1,node1:2").start().send("mpirun ./alltoall\n").finish();
    outcome.succeeds().prints("alltoall ok: 3 ranks on 2 hosts");
}
