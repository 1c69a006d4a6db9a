//! Why a file or a key cannot be used.

use std::fmt::Display;
use std::path::{Path, PathBuf};

pub(crate) type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("there is no home directory in which to keep your keys: set SECMPI_HOME to a directory")]
    NoHome,
    #[error(transparent)]
    KeyMemory(#[from] secmpi_wire::KeyMemoryError),
}

impl Error {
    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::File { path: path.to_owned(), cause: cause.to_string() }
    }
}
