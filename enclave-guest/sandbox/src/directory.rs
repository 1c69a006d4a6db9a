//! The job's private directory, as far as it lies among the node's own files.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Access, StatVfsMountFlags, access, statvfs};

use crate::layout::{DATA, PROGRAMS, SCRATCH, SESSION, SHM, TEMPORARY, WORK_CONTENTS, WORK_LINK};
use crate::mounts::Mounts;
use crate::plan::Plan;
use crate::spec::Isolation;

/// Leaves room for the names below it within the 108 bytes of a socket's path.
const MAX_PARENT: usize = 62;

/// Staged programs run from there, and nothing in it may cross the network.
fn can_hold_files(parent: &Path) -> bool {
    access(parent, Access::WRITE_OK).is_ok()
        && statvfs(parent).is_ok_and(|found| !found.f_flag.contains(StatVfsMountFlags::NOEXEC))
        && Mounts::read().is_ok_and(|mounts| mounts.holding(parent).is_none_or(|mount| mount.is_local()))
}

/// The path goes into lists that are split at spaces and colons.
fn is_plain(path: &str) -> bool {
    path.len() <= MAX_PARENT && path.chars().all(|c| c.is_alphanumeric() || "/._-+".contains(c))
}

/// Where a node without namespaces can hold a job's directory: in memory if possible.
pub fn bare_parent(configured: Option<&Path>) -> Result<PathBuf> {
    let usual = [Some(SHM.into()), std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from), Some("/tmp".into())];
    let candidates = configured.map_or_else(|| usual.into_iter().flatten().collect(), |path| vec![path.to_owned()]);
    let mut real = candidates.iter().filter_map(|path| path.canonicalize().ok());
    real.find(|path| path.to_str().is_some_and(is_plain) && can_hold_files(path)).with_context(|| {
        format!(
            "none of {candidates:?} can hold a job: that needs a local, writable directory with a short and plain \
             path, which is not mounted noexec"
        )
    })
}

fn make_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
}

/// Makes [`Plan::paths_on_node`], and notes each in `made`: what was there before is not the job's to erase.
pub(crate) fn make<'a>(plan: &'a Plan, made: &mut Vec<&'a Path>) -> Result<()> {
    let is_bare = plan.isolation == Isolation::Bare;
    if let Some(contents) = plan.storage.as_deref().or(is_bare.then_some(&plan.directory)) {
        let parent = contents.parent().unwrap_or(contents);
        ensure!(
            parent.canonicalize().is_ok_and(|parent| can_hold_files(&parent)),
            "{} cannot hold a job: it must be local, writable and not mounted noexec",
            parent.display()
        );
    }
    for path in plan.paths_on_node() {
        let result = match plan.storage_apart() {
            Some(storage) if is_bare && storage != path => symlink(storage, path),
            _ => make_private(path),
        };
        if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists) {
            bail!(
                "{} exists already, so two nodes of this job share one machine, which needs user namespaces: name \
                 each machine once",
                path.display()
            );
        }
        result.with_context(|| format!("cannot make {}", path.display()))?;
        made.push(path);
        if plan.user.is_another() {
            lchown(path, Some(plan.user.uid), Some(plan.user.gid))?;
        }
    }
    Ok(())
}

/// Makes what every job's directory has. `path` leads to that directory.
pub(crate) fn fill(plan: &Plan, path: &Path) -> Result<()> {
    let attempt = || {
        fs::set_permissions(path, Permissions::from_mode(0o700))?;
        for name in [SESSION, TEMPORARY, PROGRAMS, DATA, WORK_CONTENTS, SCRATCH] {
            make_private(&path.join(name))?;
        }
        fs::set_permissions(path.join(DATA), Permissions::from_mode(0o500))?;
        symlink(plan.work_directory(), path.join(WORK_LINK))
    };
    attempt().context("cannot fill the job's directory")
}

/// Follows no link.
pub(crate) fn erase(path: &Path) -> io::Result<()> {
    if !rustix::process::geteuid().is_root() && !path.is_symlink() {
        unlock(path);
    }
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// Only root can empty a read-only directory.
fn unlock(directory: &Path) {
    let _ = fs::set_permissions(directory, Permissions::from_mode(0o700));
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).for_each(|entry| unlock(&entry.path()));
}
