//! One emulated board: QEMU and its software TPM, with their files in a directory.

use crate::bundle::SignedBundle;
use crate::failure::{self, Failure};
use crate::layout::NodeLayout;
use secmpi_boot::board::{BUNDLE, LOADER, MIB, OWNER_OFFSET};
use secmpi_boot::tpm::{Tpm, TpmError};
use secmpi_glue::{Child, connect_in, log_end, swtpm};
use serde::{Deserialize, Serialize};
use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub(crate) const ERRORS: &str = "emulator.log";
pub(crate) const CONSOLE: &str = "console.log";
const CONSOLE_SOCKET: &str = "console.sock";
const NETWORK_SOCKET: &str = "network.sock";
pub(crate) const QEMU: &str = "qemu-system-aarch64";
/// Has a board's clock advance by one nanosecond for each instruction, however fast the host runs them.
pub(crate) const COUNT_INSTRUCTIONS: [&str; 2] = ["-icount", "shift=0"];
/// It has RNDR, and addresses of 48 bits.
const USUAL_CPU: &str = "neoverse-v1";
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum MachineError {
    #[error("cannot use {0}: {1}")]
    Files(PathBuf, io::Error),
    #[error("cannot start qemu-system-aarch64: {0}; install qemu-system-arm")]
    Qemu(io::Error),
    #[error(transparent)]
    Swtpm(io::Error),
    #[error("swtpm gave a node no attestation key: {0}; check that `swtpm --version` works")]
    Tpm(#[from] TpmError),
    #[error("the loader's image is cut short; build it again with `make arm`")]
    Loader,
    #[error(transparent)]
    Stopped(#[from] Failure),
}

/// What QEMU is to emulate.
#[derive(Serialize, Deserialize)]
pub struct Board {
    cpu: String,
    cores: u16,
    memory: u64,
    counts_instructions: bool,
}

impl Board {
    /// `model` is QEMU's name for a processor.
    pub fn new(node: &NodeLayout, model: Option<&str>) -> Result<Self, MachineError> {
        let cpu = cpu_argument(model)?;
        Ok(Self { cpu, cores: node.physical_cores(), memory: node.memory, counts_instructions: false })
    }

    /// Makes each instruction take one nanosecond of the board's time.
    pub fn count_instructions(&mut self) {
        self.counts_instructions = true;
    }
}

/// The value of QEMU's `-cpu`. A `model` with properties is taken as it is.
pub(crate) fn cpu_argument(model: Option<&str>) -> Result<String, MachineError> {
    let known = Command::new(QEMU).args(["-cpu", "help"]).output().map_err(MachineError::Qemu)?.stdout;
    let has_usual = String::from_utf8_lossy(&known).split_whitespace().any(|name| name == USUAL_CPU);
    // Hafnium saves no SVE state, and takes LPA2 for a lack of 4 KiB pages.
    Ok(match model.unwrap_or(if has_usual { USUAL_CPU } else { "max" }) {
        "max" => "max,sve=off,sme=off,pauth=off,lpa2=off".into(),
        name @ (USUAL_CPU | "neoverse-n2") => format!("{name},sve=off,pauth=off"),
        other => other.into(),
    })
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

    /// Gives a board what it boots.
    pub fn install(directory: &Path, loader: &[u8], bundle: &SignedBundle) -> Result<(), MachineError> {
        let mut loader = loader.to_vec();
        loader.get_mut(OWNER_OFFSET..OWNER_OFFSET + 32).ok_or(MachineError::Loader)?.copy_from_slice(&bundle.owner.0);
        let images = [("loader.bin", &loader), ("bundle.bin", &bundle.bytes)];
        images.iter().try_for_each(|(name, data)| fs::write(directory.join(name), data)).map_err(files(directory))
    }

    /// Powers on the board in `directory`. `mac` is the address of its network card.
    pub fn boot(directory: &Path, board: &Board, mac: [u8; 6]) -> Result<Self, MachineError> {
        [CONSOLE, ERRORS].iter().try_for_each(|name| fs::write(directory.join(name), [])).map_err(files(directory))?;
        let (log, mut qemu) = (directory.join(ERRORS), Command::new(QEMU));
        let (_swtpm, tpm) = swtpm::for_qemu(&log, "tpm").map_err(MachineError::Swtpm)?;
        qemu.args(qemu_arguments(board, mac, &tpm)).args(["-cpu", &board.cpu]).process_group(0);
        if board.counts_instructions {
            qemu.args(COUNT_INSTRUCTIONS);
        }
        let qemu = Child::spawn(&mut qemu, &log, &[&tpm]).map_err(MachineError::Qemu)?;
        Ok(Self { directory: directory.to_owned(), qemu, _swtpm })
    }

    /// The process ID of its QEMU.
    pub fn pid(&self) -> u32 {
        self.qemu.0.id()
    }

    /// Plugs into the board's network card. Each Ethernet frame follows its length, in four big-endian bytes.
    pub fn network(&mut self) -> Result<UnixStream, MachineError> {
        let start = Instant::now();
        loop {
            match connect_in(&self.directory, NETWORK_SOCKET) {
                Err(_) if start.elapsed() < PATIENCE => self.check()?,
                outcome => return outcome.map_err(files(&self.directory.join(NETWORK_SOCKET))),
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// The serial line of the board that runs in `directory`.
    pub fn open_console(directory: &Path) -> io::Result<UnixStream> {
        connect_in(directory, CONSOLE_SOCKET)
    }

    /// Fails, with the reason, if the board is off, or if Hafnium, the primary or a VM's kernel has failed.
    pub fn check(&mut self) -> Result<(), MachineError> {
        check_board(&self.directory, &mut self.qemu)
    }

    /// What the board has printed since it was powered on, or the last 4 MiB of that.
    pub fn console(&self) -> String {
        read_log(&self.directory, CONSOLE)
    }
}

pub(crate) fn check_board(directory: &Path, qemu: &mut Child) -> Result<(), MachineError> {
    // This is asked first, so that the logs of a board that is off are complete.
    let is_running = matches!(qemu.0.try_wait(), Ok(None));
    if let Some(failure) = failure::first_on(&read_log(directory, CONSOLE)) {
        return Err(failure.into());
    }
    if is_running {
        return Ok(());
    }
    let errors = read_log(directory, ERRORS);
    let complaint = errors.lines().find(|line| line.starts_with("qemu")).unwrap_or("QEMU ended without a message");
    Err(Failure::Reported(complaint.trim().replace(char::is_control, " ")).into())
}

pub(crate) fn read_log(directory: &Path, name: &str) -> String {
    String::from_utf8_lossy(&log_end(&directory.join(name))).into_owned()
}

pub(crate) fn files(path: &Path) -> impl Fn(io::Error) -> MachineError {
    |error| MachineError::Files(path.to_owned(), error)
}

fn qemu_arguments(Board { cores, memory, .. }: &Board, mac: [u8; 6], tpm: &UnixStream) -> Vec<String> {
    let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
    // A reset would leave the secondaries' memory to the next boot.
    let arguments = format!(
        "-nodefaults -no-user-config -display none -no-reboot -accel tcg -m {memory_mib}
         -machine virt,virtualization=on,gic-version=3 -smp {cores}
         -device loader,file=loader.bin,addr={LOADER:#x},force-raw=on,cpu-num=0
         -device loader,file=bundle.bin,addr={BUNDLE:#x},force-raw=on
         -chardev socket,id=tpm,fd={tpm} -tpmdev emulator,id=tpm,chardev=tpm -device tpm-tis-device,tpmdev=tpm
         -netdev stream,id=net,server=on,addr.type=unix,addr.path={NETWORK_SOCKET}
         -global virtio-mmio.force-legacy=false -device virtio-net-device,netdev=net,mac={mac},bus=virtio-mmio-bus.0
         -chardev socket,id=console,path={CONSOLE_SOCKET},server=on,wait=off,logfile={CONSOLE} -serial chardev:console",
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
