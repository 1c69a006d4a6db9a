//! A node's software TPM. Each start gets a copy of its factory state, so nothing that a guest stores in it lasts.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use secmpi_local::Authority;

use super::child::Child;
use crate::files;

const FACTORY: &str = "tpm-factory";
const WORKING: &str = "tpm";
const STATE_FILE: &str = "tpm2-00.permall";

fn swtpm(node: &Path, state: &str, args: &[&str], sockets: &[&UnixStream]) -> Result<Child> {
    let mut command = Command::new("swtpm");
    command.args(["socket", "--tpm2", "--tpmstate", &format!("dir={state}")]).args(args);
    Child::spawn(&mut command, node, sockets).context("cannot run `swtpm`: install the package swtpm")
}

/// Makes the factory state: a certified endorsement key, and one bank of PCRs.
pub(super) fn manufacture(name: &str, authority: &Authority) -> Result<()> {
    let node = Path::new(name);
    fs::create_dir(node.join(FACTORY))?;
    // The TPM library reaches swtpm only by TCP, with the control port after the command port.
    let port = free_port_pair().context("the loopback address has no free ports")?;
    let sockets = ["--server", &format!("type=tcp,port={port}"), "--ctrl", &format!("type=tcp,port={}", port + 1)];
    let mut tpm = swtpm(node, FACTORY, &[&sockets[..], &["--flags", "not-need-init,startup-clear"]].concat(), &[])?;
    let deadline = Instant::now() + Duration::from_secs(60);
    let socket = loop {
        if let Ok(socket) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) {
            break socket;
        }
        ensure!(tpm.0.try_wait()?.is_none(), "swtpm failed: {}", files::tail(&node.join(files::QEMU_LOG)).join("; "));
        ensure!(Instant::now() < deadline, "swtpm did not start within a minute");
        std::thread::sleep(Duration::from_millis(5));
    };
    keep_only_sha256(socket)?;
    authority.provision(&format!("swtpm:host=127.0.0.1,port={port}"), name)
}

fn free_port_pair() -> Option<u16> {
    (0..100).find_map(|_| {
        let first = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok()?;
        let port = first.local_addr().ok()?.port();
        TcpListener::bind((Ipv4Addr::LOCALHOST, port.checked_add(1)?)).ok().map(|_| port)
    })
}

/// Firmware hashes the image once for each bank, which takes seconds when emulated.
/// TPM 2.0 Library, part 3, 22.5: TPM2_PCR_Allocate.
fn keep_only_sha256(mut tpm: TcpStream) -> Result<()> {
    const SHA256: u8 = 0x0b;
    // With sessions, 55 bytes in all, the command's code, the platform hierarchy, its empty password, four banks.
    let mut command = vec![0x80, 0x02, 0, 0, 0, 55, 0, 0, 0x01, 0x2b, 0x40, 0, 0, 0x0c];
    command.extend([0, 0, 0, 9, 0x40, 0, 0, 0x09, 0, 0, 0, 0, 0, 0, 0, 0, 4]);
    for algorithm in [0x04, SHA256, 0x0c, 0x0d] {
        let selected = if algorithm == SHA256 { 0xff } else { 0 };
        command.extend([0, algorithm, 3, selected, selected, selected]);
    }
    tpm.write_all(&command)?;
    let mut response = [0; 64];
    let length = tpm.read(&mut response)?;
    ensure!(length >= 10 && response[6..10] == [0; 4], "swtpm refused its PCR banks: {:02x?}", &response[..length]);
    Ok(())
}

/// Starts the TPM, and returns the socket through which QEMU drives it.
pub(super) fn start(node: &Path) -> Result<(Child, UnixStream)> {
    let working = node.join(WORKING);
    if working.exists() {
        fs::remove_dir_all(&working)?;
    }
    fs::create_dir(&working)?;
    fs::copy(node.join(FACTORY).join(STATE_FILE), working.join(STATE_FILE))?;
    let (for_qemu, own) = UnixStream::pair()?;
    let control = format!("type=unixio,clientfd={}", own.as_raw_fd());
    Ok((swtpm(node, WORKING, &["--ctrl", &control], &[&own])?, for_qemu))
}
