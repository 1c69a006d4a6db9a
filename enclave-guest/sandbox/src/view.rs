//! The files that a job sees in its mount namespace.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};

use crate::bind::{Held, bind, cover, restrict};
use crate::mounts::{Mounts, is_below};
use crate::plan::{Plan, SHM};
use crate::{directory, names, network, rdma};

/// From now on no mount of the node's appears here: it would come writable.
pub(crate) fn detach() -> Result<()> {
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).context("cannot change mounts")
}

/// Mounts `/proc` or `/sys` anew, to show this process's namespaces. The kernel refuses where parts of the old one are
/// masked, as in Docker; that gives `false`.
pub(crate) fn renew(kind: &str, point: &str) -> Result<bool> {
    let mounts = Mounts::read()?;
    let flags = mounts.holding(Path::new(point)).map_or(MountFlags::empty(), |old| old.flags);
    match mount(kind, point, kind, flags | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, None) {
        Err(Errno::PERM | Errno::ACCESS) => Ok(false),
        other => other.map(|()| true).with_context(|| format!("cannot mount {point} in the sandbox")),
    }
}

pub(crate) fn build(plan: &Plan, shares: &[PathBuf]) -> Result<()> {
    close_network_file_systems(shares)?;
    if plan.network.is_some() {
        show_own_devices()?;
    }
    hide_rdma()?;
    // Held first, since the next steps cover the node's /dev/shm.
    let storage = plan.storage.as_deref().map(Held::new).transpose()?;
    let in_shm = shares.iter().filter(|share| share.starts_with(SHM) && *share != Path::new(SHM));
    let in_shm: Vec<_> = in_shm.map(|share| Ok((Held::new(share)?, share))).collect::<Result<_>>()?;
    names::install(&plan.user, plan.network.as_ref())?;
    cover(Path::new(SHM), 0o1777)?;
    in_shm.iter().try_for_each(|(held, share)| bind(&held.path(), share))?;
    match storage {
        Some(storage) => bind(&storage.path(), &plan.directory),
        None if plan.is_on_node() => cover(&plan.directory, 0o700),
        None => {
            plan.directory.parent().map_or(Ok(()), fs::create_dir_all)?;
            directory::make_private(&plan.directory)
                .with_context(|| format!("cannot make {}", plan.directory.display()))
        }
    }
}

fn close_network_file_systems(shares: &[PathBuf]) -> Result<()> {
    // A share becomes a mount of its own, which stays writable.
    let mounts = Mounts::read()?;
    for share in shares.iter().filter(|share| mounts.holding(share).is_some_and(|mount| mount.is_way_out(shares))) {
        bind(share, share)?;
    }
    for mount in Mounts::read()?.visible.iter().filter(|mount| mount.is_way_out(shares) && !mount.is_automounter()) {
        match restrict(&mount.point, mount, MountFlags::RDONLY) {
            // What init cannot reach, the job cannot.
            Ok(()) | Err(Errno::ACCESS | Errno::NOENT) => {}
            Err(error) => Err(error).with_context(|| {
                format!("cannot make {} ({}) read-only: mend or unmount it", mount.point.display(), mount.kind)
            })?,
        }
    }
    Ok(())
}

/// `/sys` lists the network devices of the namespace that mounted it.
fn show_own_devices() -> Result<()> {
    // Control groups, for one, tell hwloc which processors the job may use.
    let mut below: Vec<PathBuf> = Vec::new();
    for mount in Mounts::read()?.visible {
        if mount.point.parent().is_some_and(|parent| parent.starts_with("/sys")) && !is_below(&mount.point, &below) {
            below.push(mount.point);
        }
    }
    let held: Vec<_> = below.iter().filter_map(|point| Some((Held::new(point).ok()?, point))).collect();
    if renew("sysfs", "/sys")? {
        return held.iter().filter(|(_, point)| point.exists()).try_for_each(|(held, point)| bind(&held.path(), point));
    }
    let (class, devices) = (Path::new("/sys/class/net"), Path::new("/sys/devices/virtual/net"));
    if class.is_dir() && devices.is_dir() {
        cover(class, 0o755)?;
        cover(devices, 0o755)?;
        for name in ["lo", network::DEVICE] {
            fs::create_dir(devices.join(name))?;
            symlink(devices.join(name), class.join(name))?;
        }
    }
    Ok(())
}

fn hide_rdma() -> Result<()> {
    for path in rdma::devices().iter().chain(&rdma::classes()).filter_map(|path| path.canonicalize().ok()) {
        if path.is_dir() {
            cover(&path, 0o555)?;
        } else {
            // A single name cannot be taken out of a directory, but it can be made a device that does not open.
            bind(Path::new("/dev/null"), &path)?;
            let mounts = Mounts::read()?;
            let mount = mounts.holding(&path).context("a mount has vanished")?;
            restrict(&path, mount, MountFlags::NODEV).with_context(|| format!("cannot hide {}", path.display()))?;
        }
    }
    Ok(())
}
