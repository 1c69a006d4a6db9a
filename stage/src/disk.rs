//! The file system of the operating system, which the owner and Linux nodes use.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, SeekFrom, Timespec, Timestamps, UTIME_OMIT, seek};
use rustix::io::Errno;
use secmpi_proto::text;

use crate::file_system::{FileSystem, Metadata, OpenFile, Program};
use crate::program_search;
use crate::protocol::{Entry, EntryKind, MAX_PIECE, Time};
use crate::text::cannot;

/// Leads the name of a directory for files that are still on their way.
pub(crate) const PARTIAL: &str = ".secmpi-partial-";
/// Leads the name of a directory for the owner's files whose names went to results.
pub(crate) const REPLACED: &str = "secmpi-replaced-";

const PAGE: u64 = 4096;

/// Runs `work` on another thread: heartbeats share this one.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// The bytes that travel for these entries, and the room that they take.
pub(crate) fn sizes<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> (u64, u64) {
    entries.into_iter().fold((0, 0), |(bytes, room): (u64, u64), entry| match entry.kind {
        EntryKind::File { stored, .. } => {
            (bytes.saturating_add(stored), room.saturating_add(stored.div_ceil(PAGE).saturating_mul(PAGE)))
        }
        _ => (bytes, room),
    })
}

pub(crate) fn open_regular(path: &Path) -> io::Result<fs::File> {
    // Without NONBLOCK, a pipe that has taken the file's name would hold this up.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = fs::File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a file")) }
}

pub(crate) struct Disk;

impl FileSystem for Disk {
    type File = fs::File;

    async fn run<T: Send + 'static>(&self, work: impl FnOnce(&Self) -> T + Send + 'static) -> T {
        blocking(move || work(&Self)).await
    }

    fn check_room(&self, directory: &Path, needed: u64) -> Result<()> {
        let found = rustix::fs::statvfs(directory).with_context(|| cannot("write in", directory))?;
        let free = found.f_bavail.saturating_mul(found.f_frsize);
        // A file system without a limit states no size.
        ensure!(
            needed <= free || found.f_blocks == 0,
            "no space for the files: they need {}, and {} has {} free",
            text::size(needed),
            directory.display(),
            text::size(free)
        );
        Ok(())
    }

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        path.canonicalize()
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        let found = path.symlink_metadata()?;
        let kind = if found.is_file() {
            let in_blocks = found.blocks().saturating_mul(512);
            EntryKind::File { size: found.len(), stored: found.len().min(in_blocks) }
        } else if found.is_dir() {
            EntryKind::Directory
        } else if found.is_symlink() {
            EntryKind::Link(fs::read_link(path)?.into())
        } else {
            EntryKind::Special
        };
        let modified = Time { seconds: found.mtime(), nanoseconds: found.mtime_nsec() as u32 };
        Ok(Metadata { kind, mode: found.mode(), modified })
    }

    fn read_directory(&self, path: &Path) -> io::Result<Vec<OsString>> {
        fs::read_dir(path)?.map(|child| Ok(child?.file_name())).collect()
    }

    async fn open(&self, path: &Path) -> io::Result<fs::File> {
        let path = path.to_owned();
        blocking(move || open_regular(&path)).await
    }

    async fn create(&self, path: &Path) -> io::Result<fs::File> {
        let path = path.to_owned();
        blocking(move || fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)).await
    }

    fn create_directories(&self, path: &Path) -> io::Result<()> {
        fs::create_dir_all(path)
    }

    fn create_link(&self, path: &Path, target: &Path) -> io::Result<()> {
        symlink(target, path)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        fs::set_permissions(path, Permissions::from_mode(mode))
    }

    fn set_time(&self, path: &Path, time: Time) -> io::Result<()> {
        let times = Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
            last_modification: Timespec { tv_sec: time.seconds, tv_nsec: time.nanoseconds.min(999_999_999).into() },
        };
        Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn find_programs(&self, base: &Path, directory: Option<&Path>, arguments: &[OsString]) -> Vec<Program> {
        program_search::find(directory.filter(|path| path.is_dir()).unwrap_or(base), arguments)
    }
}

impl OpenFile for fs::File {
    const STEP: usize = MAX_PIECE;

    async fn run<T: Send + 'static>(self, work: impl FnOnce(&Self) -> T + Send + 'static) -> (Self, T) {
        blocking(move || {
            let result = work(&self);
            (self, result)
        })
        .await
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn next_data(&self, offset: u64) -> io::Result<Option<Range<u64>>> {
        let start = match seek(self, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(None),
            start => start?,
        };
        // If the file has just shrunk, the read that follows finds its end.
        let end = seek(self, SeekFrom::Hole(start)).unwrap_or(u64::MAX);
        Ok(Some(start..end.max(start + 1)))
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        FileExt::read_at(self, buffer, offset)
    }

    fn write_all_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        FileExt::write_all_at(self, data, offset)
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }
}
