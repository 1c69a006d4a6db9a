//! A node's software TPM. Each start gets a copy of its factory state, so nothing that a guest stores in it lasts.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use secmpi_glue::{Authority, Child, swtpm};

use crate::files;

const FACTORY: &str = "tpm-factory";
const WORKING: &str = "tpm";
const STATE_FILE: &str = "tpm2-00.permall";
const SHA256: u8 = 0x0b;
const SHA384: u8 = 0x0c;

/// Makes the factory state: a certified endorsement key, and the SHA-256 bank of PCRs. A boot from the disk also gets
/// the SHA-384 bank, as on AWS.
pub(super) fn manufacture(name: &str, authority: &Authority, from_disk: bool) -> Result<()> {
    let node = Path::new(name);
    fs::create_dir(node.join(FACTORY))?;
    // The TPM library reaches swtpm only by TCP, with the control port after the command port.
    let port = free_port_pair().context("the loopback address has no free ports")?;
    let _tpm = swtpm::on_port(&node.join(files::QEMU_LOG), FACTORY, port)?;
    keep_banks(
        TcpStream::connect((Ipv4Addr::LOCALHOST, port))?,
        if from_disk { &[SHA256, SHA384] } else { &[SHA256] },
    )?;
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
fn keep_banks(mut tpm: TcpStream, banks: &[u8]) -> Result<()> {
    // With sessions, 55 bytes in all, the command's code, the platform hierarchy, its empty password, four banks.
    let mut command = vec![0x80, 0x02, 0, 0, 0, 55, 0, 0, 0x01, 0x2b, 0x40, 0, 0, 0x0c];
    command.extend([0, 0, 0, 9, 0x40, 0, 0, 0x09, 0, 0, 0, 0, 0, 0, 0, 0, 4]);
    for algorithm in [0x04, SHA256, SHA384, 0x0d] {
        let selected = if banks.contains(&algorithm) { 0xff } else { 0 };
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
    Ok(swtpm::for_qemu(&node.join(files::QEMU_LOG), WORKING)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_manufactured_tpm_answers_on_qemus_socket() {
        const GET_CAPABILITY: u32 = 1;
        let node = tempfile::tempdir().unwrap();
        manufacture(node.path().to_str().unwrap(), &Authority::new().unwrap(), true).unwrap();
        let (_tpm, mut control) = start(node.path()).unwrap();
        control.write_all(&GET_CAPABILITY.to_be_bytes()).unwrap();
        let mut capabilities = [0; 8];
        control.read_exact(&mut capabilities).unwrap();
        assert_ne!(capabilities, [0; 8]);
    }
}
