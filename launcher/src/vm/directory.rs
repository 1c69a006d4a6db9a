//! A cluster directory that `secmpi vm up` fills: the nodes, the policy, and the guests' state.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::console;
use anyhow::{Context, Result, ensure};
use secmpi_qemu::{Cluster, Node};

const NODES: &str = "cluster.toml";
const POLICY: &str = "policy.toml";
const STATE: &str = "guests";

pub(super) struct Directory {
    pub(super) path: PathBuf,
    pub(super) guests: Cluster,
}

impl Directory {
    pub(super) fn at(path: &Path) -> Self {
        Self { path: path.to_owned(), guests: Cluster::at(path.join(STATE)) }
    }

    /// A file that goes when the guests do.
    fn state_file(&self, name: &str) -> PathBuf {
        self.path.join(STATE).join(name)
    }

    /// Makes room for new guests, and keeps any other `up` out until the result is dropped.
    pub(super) fn claim(&self) -> Result<File> {
        fs::create_dir_all(&self.path).context("cannot create the directory")?;
        let lock = File::open(&self.path)?;
        ensure!(lock.try_lock().is_ok(), "another `secmpi vm up` is at work on it");
        ensure!(!self.guests.is_running(), "its guests are running already: end them with `secmpi vm down`");
        if self.guests.exists() {
            self.take_down()?;
        }
        ensure!(!self.path.join(NODES).exists(), "its {NODES} describes other nodes: name another directory");
        Ok(lock)
    }

    pub(super) fn write(&self, nodes: &[Node], slots: u8, policy: &[u8]) -> Result<()> {
        let policy_path = self.path.join(POLICY);
        if policy_path.exists() {
            let unused = (1..).map(|n| self.path.join(format!("{POLICY}.{n}"))).find(|path| !path.exists());
            let kept = unused.expect("some number is unused");
            fs::rename(&policy_path, &kept)?;
            console::note(format_args!("your earlier policy is now {}", kept.display()));
        }
        fs::write(self.state_file(POLICY), policy)?;
        fs::write(policy_path, policy)?;

        let mut text = "# Written by `secmpi vm up`.\nversion = 1\n".to_owned();
        for Node { name, agent, address, .. } in nodes {
            text += &format!("\n[[node]]\nname = \"{name}\"\nagent = \"{agent}\"\n");
            text += &format!("addresses = [\"{address}\"]\nslots = {slots}\n");
        }
        Ok(fs::write(self.path.join(NODES), text)?)
    }

    /// Ends the guests, and removes what `up` wrote. A policy that the user has edited stays.
    pub(super) fn take_down(&self) -> Result<()> {
        ensure!(self.path.is_dir(), "there is no such directory");
        if !self.guests.exists() {
            console::note(format_args!("{} has no guests", self.path.display()));
            return Ok(());
        }
        let written = fs::read(self.state_file(POLICY)).ok();
        let unedited = written.is_some() && written == fs::read(self.path.join(POLICY)).ok();
        self.guests.down()?;
        for name in [NODES].into_iter().chain(unedited.then_some(POLICY)) {
            match fs::remove_file(self.path.join(name)) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }
}
