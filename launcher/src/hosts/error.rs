//! Why the hosts of a job cannot be read.

use std::io;
use std::path::PathBuf;

use super::entry::Flaw;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot read the hostfile {}: {cause}", .path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{}:{line}: {flaw}", .path.display())]
    Line { path: PathBuf, line: usize, flaw: Flaw },
    #[error("{} names no host; write one on each line, such as `node1 slots=4`", .0.display())]
    Empty(PathBuf),
    #[error("--host: {0}")]
    List(Flaw),
    #[error("cannot understand Slurm's {variable}={value:?}; name the hosts with --host or --hostfile")]
    Slurm { variable: &'static str, value: String },
}
