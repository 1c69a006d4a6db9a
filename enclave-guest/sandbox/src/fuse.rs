//! The mount for a volume. It needs no privilege, since the sandbox's user namespace owns its mounts.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount};

use crate::layout::VOLUME;
use crate::spec::Volume;
use crate::user::User;

/// Returns the device that its requests come from, and the `/proc` that knows the threads which they name. The kernel
/// wants the device opened in the namespace that mounts.
pub(crate) fn mount_volume(volume: Volume, User { uid, gid, .. }: &User) -> Result<[OwnedFd; 2]> {
    let attempt = || {
        let device = File::options().read(true).write(true).open("/dev/fuse")?;
        // The others that it allows are those within this user namespace, such as a container's root.
        let fd = device.as_raw_fd();
        let options = format!("fd={fd},rootmode=40000,user_id={uid},group_id={gid},allow_other,default_permissions");
        let mut flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
        flags.set(MountFlags::RDONLY, !volume.is_writable);
        mount("secmpi", VOLUME, "fuse.secmpi", flags, CString::new(options)?.as_c_str())?;
        std::io::Result::Ok([device.into(), File::open("/proc")?.into()])
    };
    attempt().context("cannot mount the volume: the node needs the fuse module, and a /dev/fuse that users can open")
}
