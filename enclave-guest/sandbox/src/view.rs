//! The files that a job sees in its mount namespace.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::statvfs;
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};

use crate::bind::{Held, bind, cover, cover_with_options, make_read_only, make_room_for, restrict};
use crate::layout::{MOUNT_POINTS, SESSION, SHM, TEMPORARY, VOLUME, VOLUME_LINK, WORK, WORK_CONTENTS};
use crate::mounts::{Mount, Mounts, is_below};
use crate::plan::Plan;
use crate::spec::Network;
use crate::{directory, names, network, rdma, scratch};

/// Mounts that stay writable in every job, since they hold no files.
const KERNEL_INTERFACES: [&str; 4] = ["/proc", "/sys", "/dev/pts", MESSAGE_QUEUES];
const MESSAGE_QUEUES: &str = "/dev/mqueue";
/// The size of a tmpfs that has no limit.
const UNLIMITED: u64 = 0;

/// From now on no mount of the node's appears here: it would come writable.
pub(crate) fn detach() -> Result<()> {
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).context("cannot change mounts")
}

/// Mounts `/proc`, `/sys` or `/dev/mqueue` anew, to show this process's namespaces. The kernel refuses where parts of the old one are
/// masked, as in Docker; that gives `false`.
pub(crate) fn renew(kind: &str, point: &str) -> Result<bool> {
    let mounts = Mounts::read()?;
    let flags = mounts.holding(Path::new(point)).map_or(MountFlags::empty(), |old| old.flags);
    match mount(kind, point, kind, flags | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, None) {
        Err(Errno::PERM | Errno::ACCESS) => Ok(false),
        other => other.map(|()| true).with_context(|| format!("cannot mount {point} in the sandbox")),
    }
}

/// Returns the job's directory as a writable one, which the job itself does not see.
pub(crate) fn build(plan: &Plan, shares: &[PathBuf], leaves_nothing: bool) -> Result<Held> {
    close_mounts(shares, |mount| mount.is_way_out(shares))?;
    if let Some(network) = &plan.network {
        show_own_devices(network)?;
    }
    // This directory lists the queues of the IPC namespace that mounted it.
    if Path::new(MESSAGE_QUEUES).is_dir() {
        renew("mqueue", MESSAGE_QUEUES)?;
    }
    hide_rdma()?;
    // Held first, since the next steps cover the node's /dev/shm.
    let storage = plan.storage.as_deref().map(Held::new).transpose()?;
    let in_shm = shares.iter().filter(|share| share.starts_with(SHM) && *share != Path::new(SHM));
    let in_shm: Vec<_> = in_shm.map(|share| Ok((Held::new(share)?, share))).collect::<Result<_>>()?;
    names::install(&plan.user, plan.network.as_ref())?;
    cover_shared_memory()?;
    in_shm.iter().try_for_each(|(held, share)| bind(&held.path(), share))?;
    let store = mount_directory(plan, storage)?;
    add_mount_points(plan, &store)?;
    if leaves_nothing {
        let mut open: Vec<PathBuf> = KERNEL_INTERFACES.map(PathBuf::from).into();
        open.extend([SHM.into(), WORK.into(), plan.directory.to_path_buf()]);
        open.extend_from_slice(shares);
        close_mounts(shares, |mount| !mount.flags.contains(MountFlags::RDONLY) && !is_below(&mount.point, &open))?;
        scratch::install(plan, shares, &store)?;
    }
    Ok(store)
}

/// Makes some mounts read-only, but for the shares on them.
fn close_mounts(shares: &[PathBuf], is_to_close: impl Fn(&Mount) -> bool) -> Result<()> {
    // A share becomes a mount of its own, which stays writable.
    let mounts = Mounts::read()?;
    for share in shares.iter().filter(|share| mounts.holding(share).is_some_and(&is_to_close)) {
        bind(share, share)?;
    }
    for mount in Mounts::read()?.visible.iter().filter(|mount| is_to_close(mount) && !mount.is_automounter()) {
        match restrict(&mount.point, mount, MountFlags::RDONLY) {
            // What init cannot reach, the job cannot.
            Ok(()) | Err(Errno::ACCESS | Errno::NOENT) => {}
            Err(error) => Err(error).with_context(|| {
                format!(
                    "cannot make {} ({}) read-only: repair that mount, or unmount it",
                    mount.point.display(),
                    mount.kind
                )
            })?,
        }
    }
    Ok(())
}

/// The job's is as large as the node's. Where that is small, as in Docker, it gets the kernel's default: half of memory.
fn cover_shared_memory() -> Result<()> {
    let the_nodes = statvfs(SHM).with_context(|| format!("cannot find the size of {SHM}"))?;
    let memory = rustix::system::sysinfo();
    // The kernel halves a number of pages, and rounds down.
    let page_size = the_nodes.f_frsize;
    let pages = memory.totalram * u64::from(memory.mem_unit) / page_size;
    let half_of_memory = pages / 2 * page_size;
    let size = match the_nodes.f_blocks * the_nodes.f_frsize {
        UNLIMITED => UNLIMITED,
        size => size.max(half_of_memory),
    };
    cover_with_options(Path::new(SHM), format!("mode=1777,size={size}"))
}

/// Mounts and fills the job's directory, and then covers it with a view that is read-only but for the job's own parts.
fn mount_directory(plan: &Plan, storage: Option<Held>) -> Result<Held> {
    match storage {
        Some(storage) => bind(&storage.path(), &plan.directory)?,
        None => {
            fs::create_dir_all(&*plan.directory)
                .with_context(|| format!("cannot make {}", plan.directory.display()))?;
            cover(&plan.directory, 0o700)?;
        }
    }
    let store = Held::new(&plan.directory)?;
    directory::fill(plan, &store.path())?;
    bind(&store.path(), &plan.directory)?;
    make_read_only(&plan.directory)?;
    for name in [SESSION, TEMPORARY] {
        bind(&store.path().join(name), &plan.directory.join(name))?;
    }
    Ok(store)
}

/// Mounts the private working directory, and makes a place for the volume.
fn add_mount_points(plan: &Plan, store: &Held) -> Result<()> {
    let points = Path::new(MOUNT_POINTS);
    if !points.is_dir() {
        make_room_for(points)?;
        fs::create_dir(points)?;
        make_read_only(points)?;
    }
    cover(points, 0o755)?;
    bind(&store.path().join(WORK_CONTENTS), &plan.work_directory())?;
    if plan.volume.is_some() {
        fs::create_dir(VOLUME)?;
        symlink(VOLUME, VOLUME_LINK)?;
    }
    make_read_only(points)
}

/// `/sys` lists the network devices of the namespace that mounted it.
fn show_own_devices(network: &Network) -> Result<()> {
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
        let likenesses = network.interfaces.iter().map(|interface| interface.name.as_str());
        for name in ["lo", network::DEVICE].into_iter().chain(likenesses) {
            fs::create_dir(devices.join(name))?;
            symlink(devices.join(name), class.join(name))?;
        }
        for interface in &network.interfaces {
            let Some(address) = interface.hardware_address else { continue };
            let text = address.map(|byte| format!("{byte:02x}")).join(":");
            fs::write(devices.join(&interface.name).join("address"), text + "\n")?;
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
