//! The other parts of this installation, found relative to the running program.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

/// The directory that holds `bin`, `lib`, `libexec` and `share`.
pub(crate) fn prefix() -> Result<PathBuf> {
    let program = std::env::current_exe().context("cannot find the path of secmpi itself")?;
    let prefix = program.ancestors().nth(2).context("secmpi must be in the bin directory of its installation")?;
    Ok(prefix.to_owned())
}

/// The path of an installed file such as `bin/secmpi-agent`, which must exist.
pub(crate) fn find(relative: &str) -> Result<PathBuf> {
    let path = prefix()?.join(relative);
    ensure!(path.exists(), "{} is missing: run `make`, or install secmpi again", path.display());
    Ok(path)
}
