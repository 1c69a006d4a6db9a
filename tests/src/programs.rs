//! An installation of MPI, and the programs of `tests/mpi/` compiled with it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use crate::{Run, built, repository, skip};

/// The `bin` directory below the prefix that `variable` names. Without it, the calling test is skipped.
pub fn optional(variable: &str, what: &str) -> Option<PathBuf> {
    let prefix = std::env::var_os(variable);
    if prefix.is_none() {
        skip(&format!("set {variable} to the prefix of {what}"));
    }
    prefix.map(|prefix| PathBuf::from(prefix).join("bin"))
}

pub struct Mpi {
    name: &'static str,
    bin: PathBuf,
}

impl Mpi {
    /// The one on `PATH`.
    pub fn system() -> Self {
        Self { name: "system", bin: PathBuf::new() }
    }

    /// The one under the prefix `SECMPI_TEST_OMPI5`. Without it, the calling test is skipped.
    pub fn version_5() -> Option<Self> {
        optional("SECMPI_TEST_OMPI5", "an Open MPI 5 with UCX and mpi4py").map(|bin| Self { name: "ompi5", bin })
    }

    /// The one under the prefix `SECMPI_TEST_MPICH`. Without it, the calling test is skipped.
    pub fn mpich() -> Option<Self> {
        optional("SECMPI_TEST_MPICH", "an MPICH with the modules for UCX and OFI")
            .map(|bin| Self { name: "mpich", bin })
    }

    /// One of its commands, such as `mpirun`.
    pub fn tool(&self, name: &str) -> PathBuf {
        self.bin.join(name)
    }

    /// Compiles a C or Fortran source, unless that has been done since it changed.
    pub fn compile(&self, source: &str) -> PathBuf {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock();
        let (name, language) = source.split_once('.').unwrap();
        let (source, directory) = (repository("tests/mpi").join(source), built("").join("tests").join(self.name));
        let program = directory.join(name);
        let changed = |path: &PathBuf| fs::metadata(path).and_then(|metadata| metadata.modified()).ok();
        if changed(&program) < changed(&source).max(changed(&source.with_file_name("common.h"))) {
            fs::create_dir_all(&directory).unwrap();
            let mut compiler = Command::new(self.tool(if language == "c" { "mpicc" } else { "mpifort" }));
            // conda-forge's wrappers name conda-forge's compilers, which need not be installed.
            compiler.env("OMPI_CC", "gcc").env("OMPI_FC", "gfortran").env("MPICH_CC", "gcc").words("-O2 -pthread");
            // MPICH's wrapper does not say where its library is.
            compiler.args(self.bin.parent().map(|prefix| format!("-Wl,-rpath,{}/lib", prefix.display())));
            compiler.arg(source).arg("-o").arg(&program).run().succeeds();
        }
        program
    }
}

/// Checks a file against what `tests/mpi/io.c` writes with this many ranks.
#[track_caller]
pub fn assert_is_io_file(file: &[u8], ranks: usize) {
    let (parts, records) = file.split_at(2 * 10001 * 60 * ranks);
    let pattern = |offset: usize| ((offset as u32 + 7919).wrapping_mul(2654435761) >> 24) as u8;
    assert_eq!(parts.iter().enumerate().position(|(offset, byte)| *byte != pattern(offset)), None);
    let count = |rank| records.iter().filter(|&&byte| byte == b'a' + rank as u8).count();
    assert_eq!((records.len(), Vec::from_iter((0..ranks).map(count))), (20 * ranks, vec![20; ranks]));
}
