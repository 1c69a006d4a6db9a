//! The steps that a view of the files is made of.

use std::fs::{self, DirEntry, File};
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags, open};
use rustix::mount::{MountFlags, mount, mount_bind_recursive, mount_remount};

use crate::mounts::{Mount, Mounts};

/// A file or directory that stays within reach when its path is covered.
pub(crate) struct Held(OwnedFd);

impl Held {
    pub fn new(path: &Path) -> Result<Self> {
        let held = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        Ok(Self(held.with_context(|| format!("cannot open {}", path.display()))?))
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

/// Shows `source`, and the mounts below it, at `target`, which is made if it is missing.
pub(crate) fn bind(source: &Path, target: &Path) -> Result<()> {
    let attempt = || {
        if !target.exists() {
            target.parent().map_or(Ok(()), fs::create_dir_all)?;
            if source.is_dir() { fs::create_dir(target) } else { File::create(target).map(drop) }?;
        }
        std::io::Result::Ok(mount_bind_recursive(source, target)?)
    };
    attempt().with_context(|| format!("cannot mount {} in the sandbox", target.display()))
}

/// Covers a directory with an empty one in memory.
pub(crate) fn cover(directory: &Path, mode: u32) -> Result<()> {
    cover_with_options(directory, format!("mode={mode:o}"))
}

/// The same, with options for tmpfs.
pub(crate) fn cover_with_options(directory: &Path, options: String) -> Result<()> {
    let options = std::ffi::CString::new(options)?;
    mount("secmpi", directory, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, options.as_c_str())
        .with_context(|| format!("cannot mount {} in the sandbox", directory.display()))
}

/// Adds flags to the mount at `point`, which has those of `like`.
pub(crate) fn restrict(point: &Path, like: &Mount, more: MountFlags) -> rustix::io::Result<()> {
    mount_remount(point, MountFlags::BIND | like.flags | more, "")
}

/// Makes the mount that holds `path` read-only. Those below it stay as they are.
pub(crate) fn make_read_only(path: &Path) -> Result<()> {
    let mounts = Mounts::read()?;
    let mount = mounts.holding(&path.canonicalize()?).context("a mount has vanished")?;
    restrict(&mount.point, mount, MountFlags::RDONLY)
        .with_context(|| format!("cannot make {} read-only", mount.point.display()))
}

/// Lets a missing path be made, in the sandbox alone: its nearest directory becomes one in memory, with the same entries.
pub(crate) fn make_room_for(path: &Path) -> Result<()> {
    let directory = path.ancestors().find(|directory| directory.is_dir()).unwrap_or(path).canonicalize()?;
    ensure!(directory.parent().is_some(), "{} is missing on this node: create it", path.display());
    let original = Held::new(&directory)?;
    cover(&directory, 0o755)?;
    mirror(&original, &directory)
}

/// Shows each entry of `original` in `directory`, which is empty.
pub(crate) fn mirror(original: &Held, directory: &Path) -> Result<()> {
    for entry in fs::read_dir(original.path())? {
        let entry = entry?;
        let copy = directory.join(entry.file_name());
        match mirror_entry(&entry, &copy) {
            Ok(()) => {}
            // It has vanished since it was listed, or the job could not have reached it.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
                let _ = fs::remove_dir(&copy).or_else(|_| fs::remove_file(&copy));
            }
            Err(error) => return Err(error).with_context(|| format!("cannot mount {} in the sandbox", copy.display())),
        }
    }
    Ok(())
}

fn mirror_entry(entry: &DirEntry, copy: &Path) -> std::io::Result<()> {
    let kind = entry.file_type()?;
    if kind.is_symlink() {
        return symlink(fs::read_link(entry.path())?, copy);
    }
    if kind.is_dir() {
        fs::create_dir(copy)?;
    } else {
        File::create(copy)?;
    }
    Ok(mount_bind_recursive(entry.path(), copy)?)
}
