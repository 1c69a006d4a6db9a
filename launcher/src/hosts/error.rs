//! Why the hosts of a job cannot be read.

use std::io;
use std::path::PathBuf;

use secmpi_config::abridge;

use super::entry::Flaw;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot read the hostfile {}: {cause}", .path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{}:{line}: {}", .path.display(), abridge(.flaw))]
    Line { path: PathBuf, line: usize, flaw: Flaw },
    #[error("{} names no host; write one on each line, such as `node1 slots=4`", .0.display())]
    Empty(PathBuf),
    #[error("--host: {}", abridge(.0))]
    List(Flaw),
    #[error("cannot understand Slurm's {variable}={value:?}; name the hosts with --host or --hostfile")]
    Slurm { variable: &'static str, value: String },
}
