//! Compiles the stand-in driver of `tests/gpu/`, and the MPI program that uses it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use secmpi_tests::{Mpi, Run, built, repository};

/// Each library and its sources. conda-forge builds UCX for either of two versions of CUDA.
const LIBRARIES: [(&str, &str); 4] = [
    ("libcuda.so.1", "device.c memory.c"),
    ("libnvidia-ml.so.1", "nvml.c"),
    ("libcudart.so.12", "runtime.c"),
    ("libcudart.so.13", "runtime.c"),
];

/// The directory that holds the libraries, and the program `buffers`.
pub fn directory(mpi: &Mpi) -> &'static Path {
    static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();
    DIRECTORY.get_or_init(|| compile(mpi))
}

fn compile(mpi: &Mpi) -> PathBuf {
    let sources = repository("tests/gpu");
    let directory = built("").join("tests/gpu");
    fs::create_dir_all(&directory).unwrap();
    for (name, files) in LIBRARIES {
        // UCX patches the calls that allocate, and understands only how unoptimised code begins a function.
        let mut gcc = Command::new("gcc");
        gcc.current_dir(&sources).words("-O0 -shared -fPIC -pthread -Wall -Werror").words(files);
        gcc.arg(format!("-Wl,-soname,{name}"));
        // UCX asks for the runtime's symbol in a version that is named as the library is.
        gcc.args(name.starts_with("libcudart").then_some("-Wl,--default-symver"));
        gcc.arg("-o").arg(directory.join(name)).run().succeeds();
    }
    let mut mpicc = Command::new(mpi.tool("mpicc"));
    mpicc.current_dir(&sources).env("OMPI_CC", "gcc").words("-O2 buffers.c").arg(directory.join("libcuda.so.1"));
    mpicc.arg("-o").arg(directory.join("buffers")).run().succeeds();
    directory
}
