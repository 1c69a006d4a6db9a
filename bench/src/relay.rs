//! A wire that delays and loses packets, between the TAP devices `wire0` and `wire1`. Many kernels lack netem.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// An offload's packet with its headers.
const MAX_PACKET: usize = 66 << 10;
const QUEUE: usize = 8192;

/// Prints a line once the devices exist, and carries packets for ever.
pub(crate) fn run(delay_ms: f64, loss_percent: f64) -> Result<()> {
    let (delay, loss) = (Duration::from_secs_f64(delay_ms / 1e3), loss_percent / 100.0);
    // A real wire loses single packets, not an offload's bundle of them.
    let open = |name| tap(name, loss == 0.0).context("--delay and --loss need /dev/net/tun");
    let ends = [open("wire0")?, open("wire1")?];
    println!("relaying");
    thread::scope(|scope| {
        for (mut from, mut to) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
            let (queue, packets) = sync_channel::<(Instant, Vec<u8>)>(QUEUE);
            scope.spawn(move || {
                let mut packet = vec![0; MAX_PACKET];
                while let Ok(length) = from.read(&mut packet) {
                    if fastrand::f64() >= loss {
                        let _ = queue.send((Instant::now() + delay, packet[..length].to_vec()));
                    }
                }
            });
            scope.spawn(move || {
                for (due, packet) in packets {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    // A device that is not yet up refuses it.
                    let _ = to.write(&packet);
                }
            });
        }
    });
    Ok(())
}

fn tap(name: &str, has_offloads: bool) -> io::Result<File> {
    let device = File::options().read(true).write(true).open("/dev/net/tun")?;
    let offloads = if has_offloads { libc::TUN_F_CSUM | libc::TUN_F_TSO4 } else { 0 };
    // SAFETY: all zero is a valid request, the first call takes one, and the second takes a number.
    let failed = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(out, byte)| *out = byte as _);
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;
        libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &mut request) < 0
            || libc::ioctl(device.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(offloads)) < 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(device) }
}
