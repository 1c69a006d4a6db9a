//! How a request to a supervisor can fail.

use std::io;
use std::path::PathBuf;

use super::messages::Refusal;

#[derive(Debug, thiserror::Error)]
pub enum SupervisorError {
    #[error("cannot run {}: {cause}; build or install secmpi again", .program.display())]
    Spawn { program: PathBuf, cause: io::Error },
    #[error("its nodes are not running: end the cluster with `secmpi vm down`, and start it again with `secmpi vm up`")]
    NotRunning,
    #[error("cannot reach its supervisor: {0}")]
    Unreachable(io::Error),
    #[error("its supervisor ended unexpectedly")]
    Vanished,
    #[error("its supervisor did not answer: {0}")]
    NoAnswer(io::Error),
    #[error("its supervisor's answer does not fit the request")]
    UnexpectedReply,
    #[error(transparent)]
    Refused(#[from] Refusal),
}
