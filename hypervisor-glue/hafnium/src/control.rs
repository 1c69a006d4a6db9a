//! The commands' hold on a cluster's supervisor, which is through files in the cluster's state directory.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::machine::Board;

/// The supervisor holds its lock, and ends when it is gone.
pub(crate) const RUNNING: &str = "running";
/// The supervisor removes it once it has begun to boot the nodes again.
pub(crate) const RESET: &str = "reset";
pub(crate) const STATES: &str = "states.json";
const LOG: &str = "supervisor.log";
const POLL: Duration = Duration::from_millis(20);

/// The supervisor's one argument.
#[derive(Serialize, Deserialize)]
pub struct Spec {
    pub board: Board,
    pub nodes: u16,
    /// The names of each node's VMs.
    pub vms: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct VmState {
    pub name: String,
    /// Where its owner reaches its agent.
    pub agent: SocketAddr,
    /// What the job's other VMs call it.
    pub address: std::net::IpAddr,
    /// Why it has stopped, if it has.
    pub stopped: Option<String>,
}

/// A cluster's state directory.
pub struct Control(pub PathBuf);

impl Control {
    pub fn machine(&self, node: u16) -> PathBuf {
        self.0.join(format!("node{node}"))
    }

    /// Starts `supervisor`, which outlives this process.
    pub fn start(&self, supervisor: &Path, spec: &Spec) -> Result<Vec<VmState>> {
        let running = File::create(self.0.join(RUNNING))?;
        running.lock()?;
        let mut command = Command::new(supervisor);
        command.arg(serde_json::to_string(spec)?).current_dir(&self.0).process_group(0);
        let mut child = command.stdin(running).stdout(Stdio::null()).stderr(File::create(self.0.join(LOG))?).spawn()?;
        while !self.0.join(STATES).exists() {
            ensure!(child.try_wait()?.is_none(), "{}", fs::read_to_string(self.0.join(LOG))?.trim());
            std::thread::sleep(POLL);
        }
        self.states()
    }

    fn is_running(&self) -> bool {
        File::open(self.0.join(RUNNING)).is_ok_and(|file| file.try_lock_shared().is_err())
    }

    pub fn states(&self) -> Result<Vec<VmState>> {
        if !self.is_running() {
            bail!("its nodes are not running: end it with `secmpi vm down`, and start it again with `secmpi vm up`");
        }
        serde_json::from_slice(&fs::read(self.0.join(STATES))?).context("its state is damaged")
    }

    pub fn reset(&self) -> Result<()> {
        File::create(self.0.join(RESET))?;
        while self.states().is_ok() && self.0.join(RESET).exists() {
            std::thread::sleep(POLL);
        }
        self.states().map(drop)
    }

    /// Returns when the nodes are off.
    pub fn stop(&self) -> Result<()> {
        match File::open(self.0.join(RUNNING)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            running => Ok(fs::remove_file(self.0.join(RUNNING)).and_then(|()| running?.lock())?),
        }
    }
}
