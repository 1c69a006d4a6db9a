//! One emulated board: QEMU and its software TPM, with their files in a directory.

use crate::SignedBundle;
use secmpi_boot::board::{BUNDLE, LOADER, MIB, OWNER_OFFSET};
use secmpi_boot::tpm::{Tpm, TpmError};
use secmpi_glue::{Child, swtpm};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

const ERRORS: &str = "emulator.log";
const CONSOLE: &str = "console.log";
const NETWORK_SOCKET: &str = "network.sock";
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum MachineError {
    #[error("cannot use {0}: {1}")]
    Files(PathBuf, io::Error),
    #[error("cannot start qemu-system-aarch64: {0}; install qemu-system-arm")]
    Qemu(io::Error),
    #[error(transparent)]
    Swtpm(io::Error),
    #[error("swtpm gave no attestation key: {0}")]
    Tpm(#[from] TpmError),
    #[error("the loader's image is cut short; build it again with `make arm`")]
    Loader,
    #[error("the machine in {0} has stopped: {1}")]
    Stopped(PathBuf, String),
}

/// A board that runs until this is dropped, or the thread that booted it ends.
pub struct Machine {
    directory: PathBuf,
    qemu: Child,
    _swtpm: Child,
}

impl Machine {
    /// Makes a board and its TPM. Gives the TPMT_PUBLIC of the key that the loader will quote with.
    pub fn provision(directory: &Path) -> Result<Vec<u8>, MachineError> {
        fs::create_dir_all(directory.join("tpm")).map_err(files(directory))?;
        // The TPM has stored its seeds by the time it answers.
        let (_swtpm, ours) = swtpm::on_socket(&directory.join(ERRORS), "tpm").map_err(MachineError::Swtpm)?;
        ours.set_read_timeout(Some(PATIENCE)).map_err(files(directory))?;
        let mut tpm = SocketTpm(ours);
        tpm.start()?;
        Ok(tpm.attestation_key(&mut [0; _])?.public.to_vec())
    }

    /// Powers on the board in `directory`. `mac` is the address of its network card.
    pub fn boot(directory: &Path, loader: &[u8], bundle: &SignedBundle, mac: [u8; 6]) -> Result<Self, MachineError> {
        let mut loader = loader.to_vec();
        loader.get_mut(OWNER_OFFSET..OWNER_OFFSET + 32).ok_or(MachineError::Loader)?.copy_from_slice(&bundle.owner.0);
        for (name, data) in [("loader.bin", &loader[..]), ("bundle.bin", &bundle.bytes), (CONSOLE, &[]), (ERRORS, &[])]
        {
            fs::write(directory.join(name), data).map_err(files(directory))?;
        }
        let (log, mut qemu) = (directory.join(ERRORS), Command::new("qemu-system-aarch64"));
        let (_swtpm, tpm) = swtpm::for_qemu(&log, "tpm").map_err(MachineError::Swtpm)?;
        qemu.args(qemu_arguments(bundle.memory, mac, &tpm)).process_group(0);
        let qemu = Child::spawn(&mut qemu, &log, &[&tpm]).map_err(MachineError::Qemu)?;
        Ok(Self { directory: directory.to_owned(), qemu, _swtpm })
    }

    /// Plugs into the board's network card. Each Ethernet frame follows its length, in four big-endian bytes.
    pub fn network(&mut self) -> Result<UnixStream, MachineError> {
        // Through the directory's descriptor, since a socket's path holds only 107 bytes.
        let directory = File::open(&self.directory).map_err(files(&self.directory))?;
        let (path, start) = (format!("/proc/self/fd/{}/{NETWORK_SOCKET}", directory.as_raw_fd()), Instant::now());
        loop {
            match UnixStream::connect(&path) {
                Err(_) if start.elapsed() < PATIENCE => self.check()?,
                outcome => return outcome.map_err(files(&self.directory.join(NETWORK_SOCKET))),
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Fails, with its last words, if the board is off, or Hafnium, the primary or a VM that is still booting has panicked.
    pub fn check(&mut self) -> Result<(), MachineError> {
        let off = !matches!(self.qemu.0.try_wait(), Ok(None));
        let (console, errors) = (self.console(), self.text(ERRORS));
        let whole_lines = &console[..console.rfind('\n').unwrap_or(0)];
        let fatal = ["secmpi-loader: refused", "Panic: ", "Kernel panic", "secmpi-relay: failed"];
        let last_words = match whole_lines.lines().find(|line| fatal.iter().any(|sign| line.contains(sign))) {
            Some(line) => line,
            None if off => errors.lines().find(|line| line.starts_with("qemu")).unwrap_or("it left no message"),
            None => return Ok(()),
        };
        Err(MachineError::Stopped(self.directory.clone(), last_words.trim().replace(char::is_control, " ")))
    }

    /// All that the board has printed since it was powered on.
    pub fn console(&self) -> String {
        self.text(CONSOLE)
    }

    fn text(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.directory.join(name)).unwrap_or_default()).into_owned()
    }
}

fn files(path: &Path) -> impl Fn(io::Error) -> MachineError {
    |error| MachineError::Files(path.to_owned(), error)
}

fn qemu_arguments(memory: u64, mac: [u8; 6], tpm: &UnixStream) -> Vec<String> {
    let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
    // Hafnium v2.5 saves no SVE state, and takes LPA2 for a lack of 4 KiB pages.
    // A reset would leave the secondaries' memory to the next boot.
    let arguments = format!(
        "-nodefaults -no-user-config -display none -no-reboot -accel tcg -m {memory_mib}
         -machine virt,virtualization=on,gic-version=3 -cpu max,sve=off,sme=off,pauth=off,lpa2=off
         -device loader,file=loader.bin,addr={LOADER:#x},force-raw=on,cpu-num=0
         -device loader,file=bundle.bin,addr={BUNDLE:#x},force-raw=on
         -chardev socket,id=tpm,fd={tpm} -tpmdev emulator,id=tpm,chardev=tpm -device tpm-tis-device,tpmdev=tpm
         -netdev stream,id=net,server=on,addr.type=unix,addr.path={NETWORK_SOCKET}
         -global virtio-mmio.force-legacy=false -device virtio-net-device,netdev=net,mac={mac},bus=virtio-mmio-bus.0
         -serial file:{CONSOLE}",
        tpm = tpm.as_raw_fd(),
        memory_mib = memory / MIB
    );
    arguments.split_whitespace().map(String::from).collect()
}

struct SocketTpm(UnixStream);

impl Tpm for SocketTpm {
    fn send(&mut self, command: &[u8]) -> Result<(), TpmError> {
        self.0.write_all(command).map_err(|_| TpmError::Silent)
    }

    fn receive(&mut self, part: &mut [u8]) -> Result<(), TpmError> {
        self.0.read_exact(part).map_err(|_| TpmError::Silent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_board_keeps_its_attestation_key() {
        let directory = tempfile::tempdir().unwrap();
        assert_eq!(Machine::provision(directory.path()).unwrap(), Machine::provision(directory.path()).unwrap());
    }
}
