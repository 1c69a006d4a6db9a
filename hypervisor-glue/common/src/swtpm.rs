//! Starts software TPMs. Each keeps its state in the directory `state`, which is named from that of its `log`.

use std::fs;
use std::io;
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::child::Child;

/// A TPM that is off until QEMU drives it through the socket.
pub fn for_qemu(log: &Path, state: &str) -> io::Result<(Child, UnixStream)> {
    on_pair(log, state, |fd| format!("--ctrl type=unixio,clientfd={fd}"))
}

/// A TPM that takes commands on the socket, and awaits TPM2_Startup.
pub fn on_socket(log: &Path, state: &str) -> io::Result<(Child, UnixStream)> {
    on_pair(log, state, |fd| format!("--fd {fd} --flags not-need-init"))
}

/// A started TPM as the TPM library reaches it: on a loopback port, with the control port after it.
pub fn on_port(log: &Path, state: &str, port: u16) -> io::Result<Child> {
    let control = port + 1;
    let ports = format!("--server type=tcp,port={port} --ctrl type=tcp,port={control}");
    let mut tpm = spawn(log, state, &format!("{ports} --flags not-need-init,startup-clear"), &[])?;
    let deadline = Instant::now() + Duration::from_secs(60);
    while [port, control].iter().any(|&port| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err()) {
        if tpm.0.try_wait()?.is_some() {
            return Err(io::Error::other(format!("swtpm failed: {}", fs::read_to_string(log)?.trim())));
        } else if Instant::now() > deadline {
            return Err(io::Error::other("swtpm did not start within a minute"));
        }
        std::thread::sleep(Duration::from_millis(3));
    }
    Ok(tpm)
}

fn on_pair(log: &Path, state: &str, channel: impl FnOnce(i32) -> String) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    Ok((spawn(log, state, &channel(theirs.as_raw_fd()), &[&theirs])?, ours))
}

fn spawn(log: &Path, state: &str, channel: &str, sockets: &[&UnixStream]) -> io::Result<Child> {
    let mut command = Command::new("swtpm");
    // A group of its own keeps the terminal's signals from it.
    command.args(["socket", "--tpm2", "--tpmstate", &format!("dir={state}")]).args(channel.split(' ')).process_group(0);
    Child::spawn(&mut command, log, sockets).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot run `swtpm`: {error}; install the package swtpm"))
    })
}
