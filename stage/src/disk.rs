//! What both ends ask of a file system.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT};

use crate::progress::amount;
use crate::protocol::{Entry, Kind, Time};

/// Leads the name of a directory for files that are still on their way.
pub(crate) const PARTIAL: &str = ".secmpi-partial-";
/// Leads the name of a directory for the owner's files whose names went to results.
pub(crate) const REPLACED: &str = "secmpi-replaced-";

/// Permissions travel; set-ID bits do not.
const MODE_BITS: u32 = 0o777;
const PAGE: u64 = 4096;

/// Runs `work` on another thread: heartbeats share this one.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

pub(crate) fn cannot(verb: &str, path: &Path) -> String {
    format!("cannot {verb} {}", path.display())
}

/// A regular file and its size. A pipe that has taken its name does not hold this up.
pub(crate) fn open(path: &Path) -> io::Result<(fs::File, u64)> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = fs::File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let found = file.metadata()?;
    if found.is_file() { Ok((file, found.len())) } else { Err(io::Error::other("it is not a file")) }
}

pub(crate) fn set_time(path: &Path, time: Time) -> io::Result<()> {
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: time.seconds, tv_nsec: time.nanoseconds.min(999_999_999).into() },
    };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Gives a file or a directory the time and the permissions of `entry`.
pub(crate) fn stamp(path: &Path, entry: &Entry) -> io::Result<()> {
    set_time(path, entry.modified)?;
    fs::set_permissions(path, Permissions::from_mode(entry.mode & MODE_BITS))
}

/// The bytes that travel for these entries, and the room that they take.
pub(crate) fn sizes<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> (u64, u64) {
    entries.into_iter().fold((0, 0), |(bytes, room): (u64, u64), entry| match entry.kind {
        Kind::File { stored, .. } => {
            (bytes.saturating_add(stored), room.saturating_add(stored.div_ceil(PAGE).saturating_mul(PAGE)))
        }
        _ => (bytes, room),
    })
}

pub(crate) fn check_room(directory: &Path, needed: u64) -> Result<()> {
    let found = rustix::fs::statvfs(directory).with_context(|| cannot("write in", directory))?;
    let free = found.f_bavail.saturating_mul(found.f_frsize);
    // A file system without a limit states no size.
    ensure!(
        needed <= free || found.f_blocks == 0,
        "no space for the files: they need {}, and {} has {} free",
        amount(needed),
        directory.display(),
        amount(free)
    );
    Ok(())
}
