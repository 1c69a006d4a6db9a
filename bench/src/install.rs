//! Finds programs: the other parts of this installation, and those on PATH.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// The path of an installed file such as `bin/secmpi`, which must exist.
pub(crate) fn find(relative: &str) -> Result<String> {
    let program = std::env::current_exe().context("cannot find the path of secmpi-bench itself")?;
    let prefix = program.ancestors().nth(3).context("secmpi-bench must be in libexec/secmpi")?;
    find_under(prefix, relative)
}

/// The same in any installation.
pub(crate) fn find_under(prefix: &Path, relative: &str) -> Result<String> {
    let path = prefix.join(relative);
    ensure!(path.exists(), "{} is missing: run `make`, or install secmpi again", path.display());
    absolute(&path)
}

/// Resolves a program as a shell would. Symbolic links stay, since mpirun acts by the name it is called.
pub(crate) fn which(program: &Path) -> Result<String> {
    let found = if program.components().count() > 1 {
        program.is_file().then(|| PathBuf::from(program))
    } else {
        let path = std::env::var_os("PATH").unwrap_or_default();
        std::env::split_paths(&path).map(|dir| dir.join(program)).find(|candidate| candidate.is_file())
    };
    absolute(&found.with_context(|| format!("{} is not installed", program.display()))?)
}

/// A path in the form that a node's shell can be given.
pub(crate) fn absolute(path: &Path) -> Result<String> {
    let path = std::path::absolute(path)?;
    Ok(path.to_str().with_context(|| format!("{} is not UTF-8: rename it", path.display()))?.to_owned())
}
