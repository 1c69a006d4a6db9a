//! One emulated board: QEMU and its software TPM, with their files in a directory.

use crate::SignedBundle;
use rustix::io::{FdFlags, fcntl_setfd};
use secmpi_boot::board::{BUNDLE, LOADER, MIB, OWNER_OFFSET};
use secmpi_boot::tpm::{Tpm, TpmError};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

const QEMU: &str = "qemu-system-aarch64";
/// The two programs' standard error. They inherit a lock on it, which so shows whether either still runs.
const ERRORS: &str = "emulator.log";
const CONSOLE: &str = "console.log";
const NETWORK_SOCKET: &str = "network.sock";
const MONITOR_SOCKET: &str = "monitor.sock";
/// In an argument, this stands for the descriptor of the socket that the program inherits.
const SOCKET: &str = "@SOCKET@";
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum MachineError {
    #[error("cannot use {0}: {1}")]
    Files(PathBuf, io::Error),
    #[error("cannot start {0}: {1}; install qemu-system-arm and swtpm")]
    Start(&'static str, io::Error),
    #[error("swtpm gave no attestation key: {0}")]
    Tpm(#[from] TpmError),
    #[error("the loader's image is cut short; build it again with `make arm`")]
    Loader,
    #[error("the machine in {0} has stopped: {1}")]
    Stopped(PathBuf, String),
    #[error("the machine in {0} did not {1} within {PATIENCE:?}")]
    Stuck(PathBuf, &'static str),
}

/// A board. It goes on running when this value is dropped.
pub struct Machine {
    directory: PathBuf,
}

impl Machine {
    pub fn at(directory: &Path) -> Self {
        Self { directory: directory.to_owned() }
    }

    /// Makes the board and its TPM. Gives the TPMT_PUBLIC of the key that the loader will quote with.
    pub fn provision(&self) -> Result<Vec<u8>, MachineError> {
        fs::create_dir_all(self.directory.join("tpm")).map_err(self.files())?;
        let log = File::create(self.directory.join(ERRORS)).map_err(self.files())?;
        let (ours, theirs) = UnixStream::pair().map_err(self.files())?;
        ours.set_read_timeout(Some(PATIENCE)).map_err(self.files())?;
        let mut swtpm = self.swtpm(&["--fd", SOCKET, "--flags", "not-need-init"], theirs, log.into())?;
        let mut tpm = SocketTpm(ours);
        let key = tpm.start().and_then(|()| Ok(tpm.attestation_key(&mut [0; _])?.public.to_vec()));
        drop(tpm);
        swtpm.wait().map_err(self.files())?;
        Ok(key?)
    }

    /// Powers the board off if it runs, and on with `bundle`. `mac` is the address of its network card.
    pub fn boot(&self, loader: &[u8], bundle: &SignedBundle, mac: [u8; 6]) -> Result<(), MachineError> {
        self.stop()?;
        let mut loader = loader.to_vec();
        loader.get_mut(OWNER_OFFSET..OWNER_OFFSET + 32).ok_or(MachineError::Loader)?.copy_from_slice(&bundle.owner.0);
        for (name, data) in [("loader.bin", &loader[..]), ("bundle.bin", &bundle.bytes), (CONSOLE, &[])] {
            fs::write(self.directory.join(name), data).map_err(self.files())?;
        }
        let errors = File::create(self.directory.join(ERRORS)).map_err(self.files())?;
        errors.lock().map_err(self.files())?;
        let (for_qemu, for_swtpm) = UnixStream::pair().map_err(self.files())?;
        let log = errors.try_clone().map_err(self.files())?;
        let mut swtpm = self.swtpm(&["--ctrl", &format!("type=unixio,clientfd={SOCKET}")], for_swtpm, log.into())?;
        let qemu = self.spawn(QEMU, &qemu_arguments(bundle.memory, mac), for_qemu, errors.into());
        let mut qemu = qemu.inspect_err(|_| drop((swtpm.kill(), swtpm.wait())))?;
        std::thread::spawn(move || (qemu.wait(), swtpm.wait()));
        Ok(())
    }

    /// Plugs into the board's network card. Each Ethernet frame follows its length, in four big-endian bytes.
    pub fn network(&self) -> Result<UnixStream, MachineError> {
        self.wait("open its network socket", || match self.connect(NETWORK_SOCKET) {
            Ok(socket) => Some(Ok(socket)),
            Err(_) => (!self.is_running()).then(|| Err(self.stopped())),
        })?
    }

    pub fn is_running(&self) -> bool {
        File::open(self.directory.join(ERRORS)).is_ok_and(|errors| errors.try_lock_shared().is_err())
    }

    /// All that the board has printed since it was powered on.
    pub fn console(&self) -> String {
        self.text(CONSOLE)
    }

    /// Why the board has stopped, as far as its logs tell.
    pub fn stopped(&self) -> MachineError {
        let logs = self.console() + &self.text(ERRORS);
        let last_words = logs.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("it left no message");
        MachineError::Stopped(self.directory.clone(), last_words.trim().replace(char::is_control, " "))
    }

    pub fn stop(&self) -> Result<(), MachineError> {
        // Held open to the end: QEMU drops a command whose sender has gone.
        let mut monitor = None;
        self.wait("stop", || {
            if monitor.is_none() {
                monitor = self
                    .connect(MONITOR_SOCKET)
                    .and_then(|mut socket| socket.write_all(b"quit\n").map(|()| socket))
                    .ok();
            }
            (!self.is_running()).then_some(())
        })
    }

    fn wait<T>(&self, goal: &'static str, mut attempt: impl FnMut() -> Option<T>) -> Result<T, MachineError> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            if let Some(outcome) = attempt() {
                return Ok(outcome);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Err(MachineError::Stuck(self.directory.clone(), goal))
    }

    /// Goes through the directory's descriptor, since a socket's path holds only 107 bytes.
    fn connect(&self, name: &str) -> io::Result<UnixStream> {
        let directory = File::open(&self.directory)?;
        UnixStream::connect(format!("/proc/self/fd/{}/{name}", directory.as_raw_fd()))
    }

    fn swtpm(&self, channel: &[&str], socket: UnixStream, errors: Stdio) -> Result<Child, MachineError> {
        let common = ["socket", "--tpm2", "--tpmstate", "dir=tpm", "--terminate"];
        self.spawn("swtpm", &[&common, channel].concat(), socket, errors)
    }

    /// Arguments name files by relative paths, so no user's path is ever parsed as an option.
    fn spawn(
        &self,
        program: &'static str,
        arguments: &[impl AsRef<str>],
        socket: UnixStream,
        errors: Stdio,
    ) -> Result<Child, MachineError> {
        let mut command = Command::new(program);
        let descriptor = socket.as_raw_fd().to_string();
        command.args(arguments.iter().map(|argument| argument.as_ref().replace(SOCKET, &descriptor)));
        command.current_dir(&self.directory).process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors);
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(move || Ok(fcntl_setfd(&socket, FdFlags::empty())?)) };
        command.spawn().map_err(|error| MachineError::Start(program, error))
    }

    fn text(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.directory.join(name)).unwrap_or_default()).into_owned()
    }

    fn files(&self) -> impl Fn(io::Error) -> MachineError {
        |error| MachineError::Files(self.directory.clone(), error)
    }
}

fn qemu_arguments(memory: u64, mac: [u8; 6]) -> Vec<String> {
    let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
    // Hafnium v2.5 saves no SVE state, and takes LPA2 for a lack of 4 KiB pages.
    // A reset would leave the secondaries' memory to the next boot.
    let arguments = format!(
        "-nodefaults -no-user-config -display none -no-reboot -accel tcg -m {memory_mib}
         -machine virt,virtualization=on,gic-version=3 -cpu max,sve=off,sme=off,pauth=off,lpa2=off
         -device loader,file=loader.bin,addr={LOADER:#x},force-raw=on,cpu-num=0
         -device loader,file=bundle.bin,addr={BUNDLE:#x},force-raw=on
         -chardev socket,id=tpm,fd={SOCKET} -tpmdev emulator,id=tpm,chardev=tpm -device tpm-tis-device,tpmdev=tpm
         -netdev stream,id=net,server=on,addr.type=unix,addr.path={NETWORK_SOCKET}
         -global virtio-mmio.force-legacy=false -device virtio-net-device,netdev=net,mac={mac},bus=virtio-mmio-bus.0
         -serial file:{CONSOLE} -monitor unix:{MONITOR_SOCKET},server=on,wait=off",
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
