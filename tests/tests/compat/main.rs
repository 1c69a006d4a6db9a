//! Other people's programs and tests, over sectcp. They are slow and need downloads: run them with `make test-compat`.

mod mpi4py;
mod ucx;

use std::path::PathBuf;
use std::time::Duration;

use secmpi_tests::{Run, Sandbox, skip};

/// It only turns a hang into a failure.
const LONG_PATIENCE: Duration = Duration::from_secs(3600);

/// Something that tests/compat/fetch brings. Without it, the calling test is skipped.
fn fetched(relative: &str) -> Option<PathBuf> {
    let path = std::env::var_os("SECMPI_TEST_COMPAT").map(|directory| PathBuf::from(directory).join(relative));
    let path = path.filter(|path| path.exists());
    if path.is_none() {
        skip(&format!("{relative} has not been fetched; `make test-compat` does that, with micromamba"));
    }
    path
}

/// `secmpi bench` gives an application a figure only if its verification passed.
fn verify_applications(mpirun: PathBuf) {
    let sandbox = Sandbox::new();
    let mut command = sandbox.secmpi("bench --rounds 1 --links sectcp-aegis-128x2 --workloads hpcc,lammps --mpirun");
    command.arg(mpirun).start().finish_within(LONG_PATIENCE).succeeds().prints("HPCC, s").prints("LAMMPS, s");
}

#[test]
#[ignore = "make test-compat runs it"]
fn hpcc_and_lammps_verify_on_the_system_stack() {
    verify_applications("mpirun".into());
}

#[test]
#[ignore = "make test-compat runs it"]
fn hpcc_and_lammps_verify_on_open_mpi_5() {
    let Some(mpirun) = fetched("ucx-1.22/bin/mpirun") else { return };
    verify_applications(mpirun);
}
