//! The first process of a node: sets it up, then keeps it alive.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read};
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_bind_recursive, mount_change};
use rustix::process::{Signal, set_parent_process_death_signal};
use secmpi_glue::{Authority, swtpm};

use crate::{names, network, plan};

/// The node's own state. It lies in the node's private memory, so nothing remains of it on any path of the caller.
const STATE: &str = "/dev/shm/.secmpi-local";
/// The one that [`plan::TCTI`] names.
const TPM_PORT: u16 = 2321;

/// Makes this process's fresh namespaces into a node. `wired` closes when the hub has made its `eth0`.
pub fn set_up(index: usize, count: usize, authority: Option<&Authority>, mut wired: PipeReader) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::system::sethostname(names::name(index).as_bytes())?;
    mount_own_views().context("cannot mount its /proc, /sys and /dev/shm (a container needs --privileged)")?;
    fs::create_dir(STATE)?;
    name_peers(count).context("cannot give it its own /etc/hosts")?;
    network::start_loopback()?;
    if let Some(authority) = authority {
        // It ends with the node.
        std::mem::forget(swtpm::on_port(&Path::new(STATE).join("swtpm.log"), ".", TPM_PORT)?);
        let provisioned = authority.provision(plan::TCTI, &names::name(index));
        provisioned.context("cannot provision its TPM (it needs the package libtss2-tcti-swtpm0)")?;
    }
    let _closed = wired.read(&mut [0])?;
    network::join(index, count)
}

/// Reaps orphans until the caller closes the socket that this process shares with the hub.
pub fn idle() -> ! {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    // What is written there is for the hub.
    let _ = poll(&mut [PollFd::new(&io::stdin(), PollFlags::empty())], None);
    // SAFETY: `_exit` is always safe; it keeps this copy of the hub from running the hub's clean-up.
    unsafe { libc::_exit(0) }
}

fn mount_own_views() -> io::Result<()> {
    let inert = MountFlags::NOSUID | MountFlags::NODEV;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount("proc", "/proc", "proc", inert | MountFlags::NOEXEC, None)?;
    mount("tmpfs", "/dev/shm", "tmpfs", inert, None)?;
    // UCX finds network devices in /sys. The new one would hide the cgroups, which tell hwloc the allowed processors.
    let cgroups = File::open("/sys/fs/cgroup");
    mount("sysfs", "/sys", "sysfs", inert | MountFlags::NOEXEC | MountFlags::RDONLY, None)?;
    if let Ok(cgroups) = cgroups {
        mount_bind_recursive(format!("/proc/self/fd/{}", cgroups.as_raw_fd()), "/sys/fs/cgroup")?;
    }
    Ok(())
}

fn name_peers(count: usize) -> io::Result<()> {
    let mut hosts: String =
        (0..count).map(|peer| format!("{} {}\n", names::address(peer), names::name(peer))).collect();
    // The machine's own entries are unreachable from here, and one of them may well be called node1.
    hosts += "127.0.0.1 localhost\n::1 localhost\n";
    let path = Path::new(STATE).join("hosts");
    fs::write(&path, hosts)?;
    Ok(mount_bind(&path, "/etc/hosts")?)
}
