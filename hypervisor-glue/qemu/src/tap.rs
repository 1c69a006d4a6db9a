//! A port of the host's bridge. QEMU's helper makes it, since that takes privilege which QEMU itself must not gain.

use std::fs;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

/// Where Debian, Fedora and QEMU's own installation keep it.
const HELPERS: [&str; 3] =
    ["/usr/lib/qemu/qemu-bridge-helper", "/usr/libexec/qemu-bridge-helper", "/usr/local/libexec/qemu-bridge-helper"];

/// The device, which lasts while it is open, and its MTU.
pub(crate) fn open(bridge: &str) -> Result<(OwnedFd, u32)> {
    let device = Path::new("/sys/class/net").join(bridge);
    ensure!(device.join("bridge").exists(), "it has no bridge {bridge}");
    let mtu = fs::read_to_string(device.join("mtu"))?.trim().parse()?;
    let helper = HELPERS.into_iter().find(|path| Path::new(path).exists()).context("it has no qemu-bridge-helper")?;
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(helper);
    command.args(["--use-vnet", "--fd=0", &format!("--br={bridge}")]).stdin(OwnedFd::from(theirs));
    let output = command.output().with_context(|| format!("cannot run {helper}"))?;
    ensure!(
        output.status.success(),
        "{helper} must be setuid, and /etc/qemu/bridge.conf must say `allow {bridge}`: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );

    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(&ours, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT)?;
    let tap = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((tap.with_context(|| format!("{helper} gave no device"))?, mtu))
}
