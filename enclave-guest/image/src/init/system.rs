//! File systems, kernel modules and kernel settings.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, chroot, symlink};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount, mount_bind, mount_move};
use rustix::process::{Resource, Rlimit, setrlimit};

pub(crate) const PATH: &str = "/usr/local/bin:/usr/bin:/usr/sbin";

const MOUNTS: [(&str, &str, &CStr); 9] = [
    ("proc", "/proc", c""),
    ("sysfs", "/sys", c""),
    ("securityfs", "/sys/kernel/security", c""),
    ("cgroup2", "/sys/fs/cgroup", c""),
    // The kernel makes the TPM's and SEV-SNP's devices for root alone, and no udev widens that.
    ("devtmpfs", "/dev", c"mode=755"),
    ("devpts", "/dev/pts", c"mode=600,ptmxmode=666"),
    ("tmpfs", "/dev/shm", c"mode=1777,size=75%"),
    ("tmpfs", "/run", c"mode=755"),
    ("tmpfs", "/tmp", c"mode=1777"),
];

const SETTINGS: [(&str, &str); 11] = [
    ("kernel/modules_disabled", "1"),
    ("kernel/modprobe", "\n"),
    ("kernel/kexec_load_disabled", "1"),
    // The host could otherwise send these commands down the serial line.
    ("kernel/sysrq", "0"),
    ("kernel/dmesg_restrict", "1"),
    ("kernel/kptr_restrict", "2"),
    ("kernel/io_uring_disabled", "2"),
    ("fs/protected_symlinks", "1"),
    ("fs/protected_hardlinks", "1"),
    ("net/ipv4/conf/all/accept_redirects", "0"),
    // The firewall lets answers in on these.
    ("net/ipv4/ip_local_port_range", "32768 60999"),
];

/// BusyBox's ways to log in or to serve files get no name in the guest.
const HIDDEN_TOOLS: [&str; 8] = ["ftpd", "getty", "httpd", "inetd", "login", "su", "sulogin", "telnetd"];

fn mount_one(kind: &str, path: &str, options: &CStr) -> Result<()> {
    fs::create_dir_all(path)?;
    let flags = if kind.starts_with("dev") { MountFlags::NOSUID } else { MountFlags::NOSUID | MountFlags::NODEV };
    mount(kind, path, kind, flags, options).with_context(|| format!("cannot mount {path}"))
}

/// Containers need `pivot_root`, which the kernel refuses on the initramfs itself. A mount over the whole of it is no
/// chroot either, in which user namespaces would be refused.
fn mount_root() -> std::io::Result<()> {
    mount_bind("/", "/run")?;
    std::env::set_current_dir("/run")?;
    mount_move(".", "/")?;
    chroot(".")
}

pub(crate) fn mount_all() -> Result<()> {
    mount_root().context("cannot mount /")?;
    MOUNTS.iter().try_for_each(|(kind, path, options)| mount_one(kind, path, options))?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

/// The SEV-SNP driver gives its reports there.
pub(crate) fn mount_configfs() -> Result<()> {
    const PATH: &str = "/sys/kernel/config";
    if fs::exists(PATH)? { mount_one("configfs", PATH, c"") } else { Ok(()) }
}

/// Gives BusyBox's tools their names, where no package brought the full program.
pub(crate) fn link_tools() -> Result<()> {
    for tool in run("--list", &[])?.lines().filter(|tool| !HIDDEN_TOOLS.contains(tool)) {
        match symlink("busybox", format!("/usr/bin/{tool}")) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
            _ => {}
        }
    }
    Ok(())
}

pub(crate) fn load_modules(list: &str) -> Result<()> {
    for path in fs::read_to_string(list)?.lines() {
        match rustix::system::finit_module(File::open(path)?, c"", 0) {
            // The last two: its hardware is absent, or that of a module on which it depends.
            Ok(()) | Err(Errno::EXIST | Errno::NODEV | Errno::NOENT) => {}
            Err(error) => return Err(error).with_context(|| format!("cannot load {path}")),
        }
    }
    Ok(())
}

/// An emulated guest on a busy host can misjudge its processor's frequency many times over, and then every time-out
/// comes early. The HPET needs no calibration.
pub(crate) fn choose_clock() -> Result<()> {
    let hypervisor = std::arch::x86_64::__cpuid(0x4000_0000);
    if hypervisor.ebx.to_le_bytes() == *b"TCGT" {
        write("/sys/devices/system/clocksource/clocksource0/current_clocksource", "hpet")?;
    }
    Ok(())
}

/// A job's sandbox opens them as the job's user, who can make devices and mounts with them only in namespaces of its own.
pub(crate) fn offer_devices() -> Result<()> {
    let offer = |path| fs::set_permissions(path, Permissions::from_mode(0o666));
    offer("/dev/net/tun").context("the kernel has no TUN driver")?;
    offer("/dev/fuse").context("the kernel has no FUSE driver")
}

pub(crate) fn lock_down() -> Result<()> {
    SETTINGS.iter().try_for_each(|(name, value)| write(&format!("/proc/sys/{name}"), value))?;
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(1 << 20) })?)
}

/// Takes the console from the kernel, whose reports of a crash hold a job's names and registers.
pub(crate) fn silence_kernel() -> Result<()> {
    write("/sys/class/tty/ttyS0/console", "N")
}

pub(crate) fn write(path: &str, value: &str) -> Result<()> {
    fs::write(path, value).with_context(|| format!("cannot write {path}"))
}

/// Runs one of BusyBox's tools, and returns its output.
pub(crate) fn run(tool: &str, args: &[&str]) -> Result<String> {
    output(Command::new("/usr/bin/busybox").arg(tool).args(args)).with_context(|| format!("{tool} failed"))
}

pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.env_clear().env("PATH", PATH).stdin(Stdio::null()).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
