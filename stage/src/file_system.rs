//! What staging needs of a file system. A Linux node's is its disk, and a Kitten VM's is in its agent's memory.

use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::protocol::{Entry, EntryKind, Time};

/// Permissions travel; set-ID bits do not.
const MODE_BITS: u32 = 0o777;

/// What a file system knows about one name. A link is described itself, with its target as it was written.
pub struct Metadata {
    pub kind: EntryKind,
    pub mode: u32,
    pub modified: Time,
}

/// A program that a command line starts.
pub struct Program {
    pub path: PathBuf,
    /// What a receipt calls it.
    pub name: PathBuf,
}

/// Its plain methods may block. Unless one says otherwise, it does not follow a link that is the last part of its path.
#[allow(async_fn_in_trait, reason = "the futures stay on one thread")]
pub trait FileSystem {
    type File: OpenFile;

    /// Does work that may take long, in a way that lets the caller's heartbeats go on.
    async fn run<T: Send + 'static>(&self, work: impl FnOnce(&Self) -> T + Send + 'static) -> T;

    /// Fails, with advice for the user, unless `bytes` more fit in `directory`.
    fn check_room(&self, directory: &Path, bytes: u64) -> Result<()>;

    /// The path without any link in it. Fails if nothing is there.
    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf>;
    fn metadata(&self, path: &Path) -> io::Result<Metadata>;
    /// The names in a directory, in any order.
    fn read_directory(&self, path: &Path) -> io::Result<Vec<OsString>>;

    /// Opens a regular file for reading. It follows links.
    async fn open(&self, path: &Path) -> io::Result<Self::File>;
    /// Makes a file that only its owner can use. Fails if the name is taken.
    async fn create(&self, path: &Path) -> io::Result<Self::File>;
    /// Makes a directory and all that are missing above it. It may exist already.
    fn create_directories(&self, path: &Path) -> io::Result<()>;
    fn create_link(&self, path: &Path, target: &Path) -> io::Result<()>;
    /// Removes anything but a directory.
    fn remove_file(&self, path: &Path) -> io::Result<()>;

    /// Sets the permissions of a file or a directory.
    fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()>;
    fn set_time(&self, path: &Path, time: Time) -> io::Result<()>;

    /// The programs that a launcher with these arguments starts, as far as they exist. It runs in `directory` if that
    /// exists, and otherwise in `base`.
    fn find_programs(&self, base: &Path, directory: Option<&Path>, arguments: &[OsString]) -> Vec<Program>;
}

/// A regular file, which may have holes.
#[allow(async_fn_in_trait, reason = "the futures stay on one thread")]
pub trait OpenFile: Sized {
    /// The most bytes to read or hash in one call of [`Self::run`], up to [`crate::protocol::MAX_PIECE`].
    const STEP: usize;

    /// Like [`FileSystem::run`]. It gives the file back with the result.
    async fn run<T: Send + 'static>(self, work: impl FnOnce(&Self) -> T + Send + 'static) -> (Self, T);

    fn size(&self) -> io::Result<u64>;
    /// The first stretch of data at or after `offset`, or a part of it that begins where it begins. It is not empty,
    /// and may reach beyond the file's end. `None` means that only a hole follows.
    fn next_data(&self, offset: u64) -> io::Result<Option<Range<u64>>>;
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
    fn write_all_at(&self, data: &[u8], offset: u64) -> io::Result<()>;
    /// A file that grows by this gains a hole.
    fn set_size(&self, size: u64) -> io::Result<()>;
}

/// Gives a file or a directory the time and the permissions of `entry`.
pub(crate) fn set_attributes(files: &impl FileSystem, path: &Path, entry: &Entry) -> io::Result<()> {
    files.set_time(path, entry.modified)?;
    files.set_mode(path, entry.mode & MODE_BITS)
}

pub(crate) fn is_link(files: &impl FileSystem, path: &Path) -> bool {
    files.metadata(path).is_ok_and(|found| matches!(found.kind, EntryKind::Link(_)))
}
