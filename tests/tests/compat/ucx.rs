//! The one plug-in binary under each release of UCX, with UCX's own tools as its clients.

use std::path::Path;

use secmpi_tests::{Run, Sandbox, repository};

use crate::{LONG_PATIENCE, fetched};

/// Runs a job of two nodes on the stack under `prefix`.
fn job(sandbox: &Sandbox, prefix: &Path) -> std::process::Command {
    let mut secmpi = sandbox.secmpi("run --local 2 --mpirun");
    secmpi.arg(prefix.join("bin/mpirun")).words("-np 2 --map-by node --mca mpi_yield_when_idle 1");
    secmpi.arg("env").arg(format!("LD_LIBRARY_PATH={}", prefix.join("lib").display()));
    secmpi
}

fn works_on(prefix: &Path) {
    // Open MPI 4 and 5 share an ABI, so the stack's libraries can stand in for those that this was built with.
    let sandbox = Sandbox::new().with_program("correctness.c");
    let correctness = job(&sandbox, prefix).arg("./correctness").start().finish_within(LONG_PATIENCE);
    correctness.succeeds().prints("correctness ok: 2 ranks on 2 hosts").lacks(" 0 bytes encrypted");

    let mut perftest = job(&sandbox, prefix);
    perftest.arg(repository("tests/compat/perftest")).arg(prefix.join("bin/ucx_perftest"));
    perftest.start().finish_within(LONG_PATIENCE).succeeds().prints("perftest ok");
}

fn works_on_conda_forge(version: &str) {
    let Some(prefix) = fetched(&format!("ucx-{version}")) else { return };
    Sandbox::new().command(prefix.join("bin/ucx_info")).arg("-v").run().prints(&format!("{version}."));
    works_on(&prefix);
}

#[test]
#[ignore = "make test-compat runs it"]
fn the_system_ucx() {
    works_on(Path::new("/usr"));
}

#[test]
#[ignore = "make test-compat runs it"]
fn ucx_1_14() {
    works_on_conda_forge("1.14");
}

#[test]
#[ignore = "make test-compat runs it"]
fn ucx_1_15() {
    works_on_conda_forge("1.15");
}

#[test]
#[ignore = "make test-compat runs it"]
fn ucx_1_16() {
    works_on_conda_forge("1.16");
}

#[test]
#[ignore = "make test-compat runs it"]
fn ucx_1_17() {
    works_on_conda_forge("1.17");
}

#[test]
#[ignore = "make test-compat runs it"]
fn ucx_1_18() {
    works_on_conda_forge("1.18");
}

#[test]
#[ignore = "make test-compat runs it"]
fn ucx_1_19() {
    works_on_conda_forge("1.19");
}

#[test]
#[ignore = "make test-compat runs it"]
fn ucx_1_20() {
    works_on_conda_forge("1.20");
}

#[test]
#[ignore = "make test-compat runs it"]
fn ucx_1_22() {
    works_on_conda_forge("1.22");
}

#[test]
#[ignore = "make test-compat runs it"]
fn ucx_1_22_loads_it_from_the_plugin_path() {
    let Some(ucx_info) = fetched("ucx-1.22/bin/ucx_info") else { return };
    let sandbox = Sandbox::new();
    sandbox.command(&ucx_info).arg("-c").run().succeeds().lacks("UCX_SECTCP_");
    let mut command = sandbox.command(&ucx_info);
    command.env("UCX_PLUGIN_PATH", sandbox.installed("lib/secmpi"));
    command.arg("-d").run().succeeds().prints("Transport: sectcp");
}
