//! The fallback for nodes that forbid namespaces: Landlock closes file systems and RDMA devices.
//!
//! There the filter in `seccomp` refuses every Internet socket, and the guard's `fallback` module, which must live in
//! a preload, gives Open MPI stand-ins for them.
//!
//! Landlock's rules only allow, and cover all below a directory. So a path is closed by allowing everything beside the way
//! to it, and nothing new can be made in the directories on that way.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use landlock::{ABI, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Access, FileType, Mode, OFlags, access, fstat, open};

use crate::mounts::{Mounts, TABLE, is_below};
use crate::plan::Plan;
use crate::rdma;

const FIX: &str = "an administrator can allow user namespaces, or boot Linux 5.13 or later with landlock in `lsm=`";

/// Adds to `trees` the largest ones below `path` that hold nothing closed.
fn find_open(path: PathBuf, closed: &[PathBuf], trees: &mut Vec<PathBuf>) {
    if !closed.iter().any(|closed| closed.starts_with(&path)) {
        trees.push(path);
    } else if !closed.contains(&path) {
        fs::read_dir(path).into_iter().flatten().flatten().for_each(|entry| find_open(entry.path(), closed, trees));
    }
}

/// Allows `rights` only in `trees`. Returns whether the kernel can.
fn confine(rights: BitFlags<AccessFs>, trees: &[PathBuf], closed: &[PathBuf]) -> Result<bool> {
    // A rule holds for a directory under any of its names, so none may be for another name of one that leads to these.
    let above = closed.iter().flat_map(|path| path.ancestors().skip(1)).filter_map(|path| path.metadata().ok());
    let above: Vec<_> = above.map(|found| (found.dev(), found.ino())).collect();
    // Any ruleset forbids moving files between directories, unless it allows that.
    let rights = rights | AccessFs::Refer;
    let mut ruleset = Ruleset::default().handle_access(rights)?.create()?.no_new_privs(false);
    for path in trees {
        let Ok(tree) = open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) else { continue };
        let Ok(found) = fstat(&tree) else { continue };
        let rights = match FileType::from_raw_mode(found.st_mode) {
            FileType::Symlink => continue,
            FileType::Directory if above.contains(&(found.st_dev, found.st_ino)) => continue,
            FileType::Directory => rights,
            _ => rights & AccessFs::from_file(ABI::V3),
        };
        ruleset = ruleset.add_rule(PathBeneath::new(tree, rights))?;
    }
    Ok(ruleset.restrict_self()?.ruleset != RulesetStatus::NotEnforced)
}

/// What Landlock has closed, and a way to learn of mounts that it has not.
pub(crate) struct Closed {
    table: File,
    points: Vec<PathBuf>,
    shares: Vec<PathBuf>,
}

pub(crate) fn close_ways_out(shares: &[PathBuf]) -> Result<Closed> {
    let (table, mounts) = (File::open(TABLE)?, Mounts::read()?);
    // One automounter of systemd's is on every node, and only ever mounts binfmt_misc.
    let ways_out = mounts.visible.iter().filter(|mount| mount.is_way_out(shares) && !mount.point.starts_with("/proc"));
    let ways_out: Vec<_> = ways_out.collect();
    let points: Vec<_> = ways_out.iter().map(|mount| mount.point.clone()).collect();
    if let Some(first) = ways_out.first() {
        let mut trees = Vec::new();
        let local = mounts.visible.iter().filter(|mount| mount.is_local() && is_below(&mount.point, &points));
        for top in local.map(|mount| mount.point.clone()).chain(["/".into()]) {
            find_open(top, &points, &mut trees);
        }
        trees.extend_from_slice(shares);
        let still_closed: Vec<_> = points.iter().filter(|point| !is_below(point, shares)).cloned().collect();
        ensure!(
            confine(AccessFs::from_write(ABI::V3), &trees, &still_closed)?,
            "{} ({}) may send files over the network, and this node has neither user namespaces nor Landlock to make \
             it read-only: pass `--share` for it, or {FIX}",
            first.point.display(),
            first.kind
        );
    }
    let devices = rdma::devices();
    if let Some(first) = devices.first() {
        let mut trees = Vec::new();
        find_open("/".into(), &devices, &mut trees);
        ensure!(
            confine(AccessFs::ReadFile | AccessFs::WriteFile, &trees, &devices)?,
            "{} sends data past the kernel, and this node has neither user namespaces nor Landlock to hide it: {FIX}",
            first.display()
        );
    }
    Ok(Closed { table, points, shares: shares.to_vec() })
}

/// For a job that leaves nothing on its node. It cannot have its own `/tmp` here, so that is closed too. `/dev/shm`
/// stays open, since programs need it for shared memory and semaphores.
pub(crate) fn close_the_node(plan: &Plan, shares: &[PathBuf]) -> Result<()> {
    if is_below(Path::new("/"), shares) {
        return Ok(());
    }
    let mut trees: Vec<PathBuf> = ["/dev", "/proc", "/sys"].map(PathBuf::from).into();
    trees.extend(plan.paths_on_node().map(Path::to_owned));
    trees.extend_from_slice(shares);
    ensure!(
        confine(AccessFs::from_write(ABI::V3), &trees, &[])?,
        "a job in a private directory must leave no file on its nodes, and this node has neither user namespaces nor \
         Landlock to enforce that: accept such files with `--share /`, or {FIX}"
    );
    Ok(())
}

impl Closed {
    /// Waits until the node mounts a network file system that the job could write to, and says so.
    pub fn breach(&self) -> anyhow::Error {
        let is_reachable = |point: &Path| access(point, Access::EXEC_OK).is_ok();
        loop {
            let _ = poll(&mut [PollFd::new(&self.table, PollFlags::PRI)], None);
            let mounts = match Mounts::read() {
                Ok(mounts) => mounts.visible,
                Err(error) => return error,
            };
            let mut new = mounts
                .iter()
                .filter(|mount| !is_below(&mount.point, &self.points) && !mount.point.starts_with("/proc"));
            if let Some(mount) = new.find(|mount| mount.is_way_out(&self.shares) && is_reachable(&mount.point)) {
                return anyhow!(
                    "{} ({}) was mounted while the job ran, and without user namespaces it cannot be made read-only: \
                     mount it before the job starts",
                    mount.point.display(),
                    mount.kind
                );
            }
        }
    }
}
