//! Results that secmpi writes to a network file system cross the network in clear, just as the job's own writes would.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

/// The type of the file system that `path` lies on, if that is a network file system and no share covers the path.
pub(super) fn closed_file_system(path: &Path, shares: &[impl AsRef<Path>]) -> Result<Option<String>> {
    let nearest = nearest_existing(path);
    let mut real_shares = shares.iter().filter_map(|share| share.as_ref().canonicalize().ok());
    if real_shares.any(|share| nearest.starts_with(share)) {
        return Ok(None);
    }
    secmpi_sandbox::network_file_system(&nearest)
}

/// Without links.
fn nearest_existing(path: &Path) -> PathBuf {
    path.ancestors().find_map(|ancestor| ancestor.canonicalize().ok()).unwrap_or_else(|| path.to_owned())
}

/// The first place on a closed file system that results would go to, with the type of that file system.
fn closed_destination(
    directory: &Path,
    patterns: &[PathBuf],
    shares: &[impl AsRef<Path>],
) -> Result<Option<(PathBuf, String)>> {
    // Results are gathered in the directory itself, whatever their names.
    let named = patterns.iter().map(|pattern| directory.join(pattern));
    for path in std::iter::once(directory.to_owned()).chain(named) {
        if let Some(kind) = closed_file_system(&path, shares)? {
            return Ok(Some((nearest_existing(&path), kind)));
        }
    }
    Ok(None)
}

/// Refuses, before a job starts, results that could not be delivered.
pub(super) fn check_before_start(patterns: &[PathBuf], shares: &[PathBuf]) -> Result<()> {
    if let Some((path, kind)) = closed_destination(&std::env::current_dir()?, patterns, shares)? {
        let path = path.display();
        bail!(
            "the results would go to {path}, on a network file system ({kind}) that would carry them in clear: use a \
             local directory, or accept that with --share {path}"
        );
    }
    Ok(())
}

/// The same for a job that has started, whose results may be asked for in another directory.
pub(super) fn check_before_fetch(directory: &Path, patterns: &[PathBuf], shares: &[String]) -> Result<()> {
    if let Some((path, kind)) = closed_destination(directory, patterns, shares)? {
        bail!(
            "the results would go to {}, on a network file system ({kind}) that would carry them in clear, and the job \
             does not share it: name a local directory with --results",
            path.display()
        );
    }
    Ok(())
}
