//! Reading users' files, and the places where secmpi keeps its own.

use crate::error::{Error, Result};
use std::borrow::Cow;
use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// The most bytes of evidence or of certificates. It is room for a bundle of 30,000 chips' certificates.
const MAX_FILE: u64 = 64 << 20;
/// The most bytes of a policy or another text. A parser of TOML needs up to a hundred times as much memory.
pub(crate) const MAX_TEXT: u64 = 4 << 20;

/// Reads a whole file of evidence or certificates.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    read_at_most(path, MAX_FILE)
}

/// Reads a whole file, or refuses it for having more than `limit` bytes. A device or a pipe is read only that far.
pub fn read_at_most(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let unreadable = |cause| Error::file(path, cause);
    let file = File::open(path).map_err(unreadable)?;
    let stated_size = file.metadata().map_err(unreadable)?.len();
    if stated_size > limit {
        return Err(Error::file(path, too_large(limit)));
    }
    // With room for all of it, a secret leaves no copy in a buffer that it has outgrown.
    let mut bytes = Vec::with_capacity(stated_size as usize + 1);
    file.take(limit + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() as u64 > limit {
        return Err(Error::file(path, too_large(limit)));
    }
    Ok(bytes)
}

pub(crate) fn too_large(limit: u64) -> String {
    format!("the file is larger than the limit of {}", secmpi_proto::text::size(limit))
}

/// Reads UTF-8, or what a byte-order mark names, as Windows writes it. The flag says that some bytes were replaced.
pub fn decode(bytes: &[u8]) -> (Cow<'_, str>, bool) {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (text, is_malformed)
}

/// The text of a file, if all of it is text.
pub fn text(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (text, is_malformed) = decode(bytes);
    (!is_malformed).then_some(text)
}

/// Reads a text file of the user's.
pub fn read_text(path: &Path) -> Result<String> {
    text(&read_at_most(path, MAX_TEXT)?).map(Cow::into_owned).ok_or_else(|| Error::file(path, "this is not UTF-8 text"))
}

/// A file of mode 0600 beside `path` that holds `bytes`, ready to be renamed so that `path` is never half written.
pub fn stage(path: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Where the owner's key and the certificate cache are.
pub fn home() -> Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("SECMPI_HOME")
        .or_else(|| Some(variable("XDG_CONFIG_HOME")?.join("secmpi")))
        .or_else(|| Some(std::env::home_dir()?.join(".config/secmpi")))
        .ok_or(Error::NoHome)
}
