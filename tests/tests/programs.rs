//! Other languages and the wider parts of MPI, under Open MPI 4.1 and 5.0.

use secmpi_tests::{Lab, Mpi, Outcome, Run, Sandbox, repository};

fn run(mpi: &Mpi, sandbox: &Sandbox, words: &str) -> Outcome {
    let mut secmpi = sandbox.secmpi("run --local 2 --mpirun");
    let outcome = secmpi.arg(mpi.tool("mpirun")).words("-np 2 --map-by node --oversubscribe").words(words).run();
    outcome.succeeds();
    outcome
}

fn compile_and_run(mpi: &Mpi, source: &str, words: &str) -> Outcome {
    let sandbox = Sandbox::new();
    sandbox.add_program(mpi, source);
    run(mpi, &sandbox, words)
}

fn spawn(mpi: &Mpi) -> Outcome {
    let lab = Lab::new(Sandbox::new(), 2);
    lab.sandbox.add_program(mpi, "features.c");
    // Open MPI 4.1.4, with or without secmpi, fails to spawn across hosts under `--map-by node`.
    let mut secmpi = lab.secmpi("run", "node0:1,node1:3");
    secmpi.arg("--mpirun").arg(mpi.tool("mpirun")).words("-np 2 ./features spawn").run()
}

macro_rules! programs {
    ($module:ident, $mpi:expr, $python:expr) => {
        mod $module {
            use super::*;

            #[test]
            fn fortran() {
                let Some(mpi) = $mpi else { return };
                compile_and_run(&mpi, "sum.f90", "./sum").prints("fortran ok: 2 ranks");
            }

            #[test]
            fn mpi4py() {
                let Some(mpi) = $mpi else { return };
                let sandbox = Sandbox::new();
                sandbox.write("objects.py", std::fs::read(repository("tests/mpi/objects.py")).unwrap());
                let words = format!("{} objects.py", mpi.tool($python).display());
                run(&mpi, &sandbox, &words).prints("mpi4py ok: 2 ranks on 2 hosts");
            }

            #[test]
            fn thread_multiple() {
                let Some(mpi) = $mpi else { return };
                compile_and_run(&mpi, "features.c", "./features threads").prints("threads ok: 2 ranks on 2 hosts");
            }

            #[test]
            fn mpi_io() {
                let Some(mpi) = $mpi else { return };
                compile_and_run(&mpi, "features.c", "./features io").prints("io ok: 2 ranks on 2 hosts");
            }

            #[test]
            fn comm_spawn() {
                let Some(mpi) = $mpi else { return };
                spawn(&mpi).succeeds().prints("spawn ok: 2 ranks on 2 hosts").prints("a child on node1 got its block");
            }
        }
    };
}

programs!(system_open_mpi, Some(Mpi::system()), "/usr/bin/python3");
programs!(open_mpi_5, Mpi::version_5(), "python3");

#[test]
fn open_mpi_5_gets_the_right_data() {
    let Some(mpi) = Mpi::version_5() else { return };
    compile_and_run(&mpi, "correctness.c", "./correctness").prints("correctness ok: 2 ranks on 2 hosts");
}
