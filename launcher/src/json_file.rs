//! Versioned JSON files, written whole or not at all.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::Value;
use tempfile::NamedTempFile;

/// A file beside `path`, which only its owner can read.
pub(crate) fn temporary_for(path: &Path) -> Result<NamedTempFile> {
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(!path.is_dir(), "cannot write {}: it is a directory", path.display());
    ensure!(directory.is_dir(), "cannot write {}: there is no directory {}", path.display(), directory.display());
    NamedTempFile::with_prefix_in(".secmpi-partial-", directory)
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Whether `path` is something like `/dev/stdout`, which must be written to and not replaced.
pub(crate) fn is_stream(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| !found.is_file()) && !path.is_dir()
}

pub(crate) fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value)? + "\n";
    let written = if is_stream(path) {
        std::fs::write(path, text)
    } else {
        let mut file = temporary_for(path)?;
        file.write_all(text.as_bytes())
            .and_then(|()| file.as_file().sync_data())
            .and_then(|()| Ok(file.persist(path).map(drop)?))
    };
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Reads a file whose `version` must be the one given.
pub(crate) fn read(path: &Path, known: u64) -> Result<Value> {
    let parse = || {
        let value: Value = serde_json::from_reader(std::io::BufReader::new(std::fs::File::open(path)?))?;
        let version = value["version"].as_u64().context("it has no format version")?;
        ensure!(
            version == known,
            "it has format version {version}, and this secmpi reads version {known}; upgrade secmpi"
        );
        Ok(value)
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}
