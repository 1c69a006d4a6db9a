//! An installation works wherever it is moved, with nothing of the checkout.

use std::fs;
use std::process::Command;

use secmpi_tests::{Run, Sandbox, repository};

#[test]
fn a_moved_installation_runs_a_job_and_has_its_manual() {
    let sandbox = Sandbox::new().with_program("alltoall.c");
    Command::new(repository("scripts/install")).arg(sandbox.path("first")).run().succeeds();
    let unit = fs::read_to_string(sandbox.path("first/lib/systemd/system/secmpi-agent.service")).unwrap();
    assert!(unit.contains(&format!("ExecStart={}", sandbox.path("first/bin/secmpi-agent").display())));

    fs::rename(sandbox.path("first"), sandbox.path("moved here")).unwrap();
    let mut secmpi = sandbox.command(sandbox.path("moved here/bin/secmpi"));
    secmpi.env("PATH", "/usr/bin:/bin").words("run --local 2 -np 2 ./alltoall");
    secmpi.run().succeeds().prints("alltoall ok: 2 ranks on 2 hosts");

    for file in ["man/man1/secmpi-run.1", "bash-completion/completions/secmpi"] {
        assert!(
            fs::read_to_string(sandbox.path("moved here/share").join(file)).unwrap().contains("hostfile"),
            "{file}"
        );
    }
}
