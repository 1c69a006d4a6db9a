//! `secmpi cc`: the cross compiler, with MPICH, UCX and sectcp linked in statically.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use super::installed::{FILES, NOT_BUILT};

const LIBRARIES: [&str; 10] =
    ["secmpi_kitten", "mpichfort", "mpich", "ucp", "uct", "ucs", "ucm", "hwloc", "numa", "sodium"];
/// Symbols that nothing calls: constructors, and our PMI, which must be chosen before MPICH's own.
const KEPT: [&str; 4] = ["PMI_Init", "ucp_global_init", "uct_init", "ucs_init"];
/// Functions of `enclave-guest/kitten/rank`, and those whose place each takes.
const REPLACED: [(&str, &[&str]); 3] = [
    ("secmpi_random", &["ucs_generate_uuid"]),
    // UCX's shared memory, which a VM has no one to share with.
    ("secmpi_null", &["uct_posix_init", "uct_posix_cleanup", "uct_sysv_init", "uct_sysv_cleanup"]),
    (
        "secmpi_null",
        &[
            "udev_new",
            "udev_unref",
            "udev_device_unref",
            "udev_device_get_property_value",
            "udev_device_new_from_subsystem_sysname",
        ],
    ),
];
/// Functions for which `enclave-guest/kitten/rank` has a `__wrap_` function.
const WRAPPED: [&str; 7] =
    ["MPI_File_open", "PMPI_File_open", "dlopen", "dlerror", "getaddrinfo", "gethostbyname", "getpwuid_r"];

/// MPICH has a packing routine for each nesting of these datatypes, and their addresses alone overflow the table that
/// static glibc can reach. Where it finds no such routine, it uses a general one.
const DATATYPES: [&str; 5] = ["blkhindx", "contig", "hindexed", "hvector", "resized"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What the program will run on
    #[arg(long, value_enum)]
    target: Target,
    /// Compile Fortran with gfortran, and not C with gcc
    #[arg(long)]
    fortran: bool,
    /// The compiler's own options and files, as you would give them to mpicc
    #[arg(value_name = "ARGS", required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Target {
    /// A Kitten VM of `secmpi vm up --platform hafnium`
    Kitten,
}

pub(crate) fn run(Args { target: Target::Kitten, fortran, mut arguments }: Args) -> Result<ExitCode> {
    // After the compiler's first option, clap takes ours for the compiler's too.
    let late_fortran_flags = arguments.extract_if(.., |argument| argument == "--fortran").count();
    let fortran = fortran || late_fortran_flags > 0;
    let directory = crate::install::prefix()?.join(FILES);
    ensure!(directory.join("libsecmpi_kitten.a").exists(), NOT_BUILT);
    let compiler = if fortran { "gfortran" } else { "gcc" };
    let mut command = Command::new(format!("aarch64-linux-gnu-{compiler}"));
    command.arg("-I").arg(directory.join("include")).args(&arguments);
    if !arguments.iter().any(|argument| ["-c", "-S", "-E", "-M", "-MM"].iter().any(|flag| argument == flag)) {
        command.arg("-L").arg(directory).args(link_options());
    }
    Err(command.exec()).with_context(|| {
        format!("cannot run aarch64-linux-gnu-{compiler}; install the package {compiler}-aarch64-linux-gnu")
    })
}

fn link_options() -> Vec<String> {
    // Symbols would only be staged and hashed: nothing can debug a VM.
    let mut options: Vec<String> = ["-static", "-no-pie", "-Wl,--gc-sections,--strip-all"].map(Into::into).into();
    options.extend(KEPT.map(|symbol| format!("-Wl,--undefined={symbol}")));
    for (function, names) in REPLACED {
        options.push(format!("-Wl,--undefined={function}"));
        options.extend(names.iter().map(|name| format!("-Wl,--wrap={name},--defsym=__wrap_{name}={function}")));
    }
    options.extend(WRAPPED.map(|name| format!("-Wl,--wrap={name}")));
    let nestings =
        DATATYPES.map(|outer| DATATYPES.map(|inner| format!("yaksuri_seqi_populate_pupfns_{outer}_{inner}")));
    for name in nestings.as_flattened() {
        options.push(format!("-Wl,--wrap={name},--defsym=__wrap_{name}=secmpi_null"));
    }
    options.push("-Wl,--start-group".into());
    options.extend(LIBRARIES.map(|library| format!("-l{library}")));
    options.extend(["-lm", "-Wl,--end-group"].map(Into::into));
    options
}
