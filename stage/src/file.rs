//! A file as receipts and job records name it.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{Context as Hasher, SHA256};
use serde::{Deserialize, Serialize};

use crate::disk;
use crate::paths::confined;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct File {
    pub path: String,
    pub size: u64,
    pub sha256: String,
}

/// The size and digest of a file's bytes so far.
pub(crate) struct FileDigest {
    hasher: Hasher,
    size: u64,
}

impl Default for FileDigest {
    fn default() -> Self {
        Self { hasher: Hasher::new(&SHA256), size: 0 }
    }
}

impl FileDigest {
    pub fn add(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.size += bytes.len() as u64;
    }

    pub fn add_zeros(&mut self, count: u64) {
        static ZEROS: [u8; 1 << 16] = [0; _];
        for done in (0..count).step_by(ZEROS.len()) {
            self.add(&ZEROS[..(count - done).min(ZEROS.len() as u64) as usize]);
        }
    }

    pub fn named(self, name: &Path) -> File {
        File { path: name.to_string_lossy().into_owned(), size: self.size, sha256: hex::encode(self.hasher.finish()) }
    }
}

impl io::Write for FileDigest {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.add(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl File {
    /// Reads the file at `path`, and calls it `name`.
    pub fn measure(path: &Path, name: &Path) -> io::Result<Self> {
        let file = disk::open_regular(path)?;
        let size = file.metadata()?.len();
        let mut digest = FileDigest::default();
        io::copy(&mut io::BufReader::with_capacity(1 << 16, io::Read::take(file, size)), &mut digest)?;
        Ok(digest.named(name))
    }

    /// Whether `path` is a file with these bytes, and no link.
    pub(crate) fn is_at(&self, path: &Path) -> bool {
        path.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() == self.size)
            && Self::measure(path, path).is_ok_and(|found| found.sha256 == self.sha256)
    }

    /// Checks that this file stands below `directory`.
    pub fn check(&self, directory: &Path) -> Result<()> {
        let name = confined(Path::new(&self.path)).context("it lies outside the directory")?;
        let mut verdict = Err(io::Error::from(rustix::io::Errno::NOENT).into());
        for path in name.iter().fold(vec![directory.to_owned()], |above, part| spelt(&above, part.as_ref())) {
            verdict = verdict.or_else(|_| {
                let found = Self::measure(&path, &name)?;
                ensure!(found.size == self.size, "it has {} bytes, not {}", found.size, self.size);
                ensure!(found.sha256 == self.sha256, "its contents differ");
                Ok(())
            });
        }
        verdict
    }
}

/// What `name` can mean in `directories`. A record has U+FFFD for the bytes of a name that are not UTF-8.
fn spelt(directories: &[PathBuf], name: &Path) -> Vec<PathBuf> {
    let text = name.to_string_lossy();
    if !text.contains(char::REPLACEMENT_CHARACTER) {
        return directories.iter().map(|directory| directory.join(name)).collect();
    }
    let entries = directories.iter().flat_map(fs::read_dir).flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy() == text).map(|entry| entry.path()).collect()
}
