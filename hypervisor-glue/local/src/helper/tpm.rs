//! A node's software TPM.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use secmpi_local::Authority;

use crate::plan::TCTI;

/// The ports that [`TCTI`] implies.
const COMMAND_PORT: u16 = 2321;
const CONTROL_PORT: u16 = COMMAND_PORT + 1;

/// Starts this node's TPM with its state in `directory`, and has its endorsement key certified.
pub fn start(directory: &Path, node: &str, authority: &Authority) -> Result<()> {
    run_swtpm(directory)?;
    authority.provision(TCTI, node).context("cannot provision its TPM (it needs the package libtss2-tcti-swtpm0)")
}

fn run_swtpm(directory: &Path) -> Result<()> {
    let log = directory.join("swtpm.log");
    let mut swtpm = Command::new("swtpm")
        .args(["socket", "--tpm2", "--flags", "not-need-init,startup-clear"])
        .args(["--tpmstate", &format!("dir={}", directory.display())])
        .args(["--server", &format!("type=tcp,port={COMMAND_PORT}")])
        .args(["--ctrl", &format!("type=tcp,port={CONTROL_PORT}")])
        .stdin(Stdio::null())
        .stderr(File::create(&log)?)
        .spawn()
        .context("cannot run `swtpm`; install the package swtpm")?;
    let deadline = Instant::now() + Duration::from_secs(60);
    while [COMMAND_PORT, CONTROL_PORT].iter().any(|&port| TcpStream::connect(("127.0.0.1", port)).is_err()) {
        ensure!(swtpm.try_wait()?.is_none(), "swtpm failed: {}", fs::read_to_string(&log)?.trim());
        ensure!(Instant::now() < deadline, "swtpm did not start within a minute");
        std::thread::sleep(Duration::from_millis(3));
    }
    Ok(())
}
