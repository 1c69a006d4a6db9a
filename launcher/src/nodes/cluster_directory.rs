//! What lies where in a cluster directory, and how the supervisors of its nodes are found.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use secmpi_config::json_file;
use serde_json::json;

use super::guest_host::HostRecord;

/// In the state of guests that run on other hosts. It holds the ID of the user's own record of those hosts.
const HOSTS_POINTER: &str = "hosts.json";
const RECORD_VERSION: u64 = 1;

pub(crate) struct ClusterDirectory {
    pub path: PathBuf,
}

impl ClusterDirectory {
    /// The list of standing agents.
    pub const NODES: &str = "cluster.toml";
    pub const POLICY: &str = "policy.toml";
    /// The state directory of QEMU guests.
    pub const GUEST_STATE: &str = "guests";
    /// The state directory of Hafnium boards.
    pub const BOARD_STATE: &str = "arm";

    pub fn at(path: &Path) -> Self {
        Self { path: path.to_owned() }
    }

    pub fn guest_state(&self) -> PathBuf {
        self.path.join(Self::GUEST_STATE)
    }

    pub fn board_state(&self) -> PathBuf {
        self.path.join(Self::BOARD_STATE)
    }

    /// Whether QEMU guests were started and not yet taken down, even if they have died.
    pub fn has_guests(&self) -> bool {
        self.has_local_guests() || self.guest_state().join(HOSTS_POINTER).exists()
    }

    fn has_local_guests(&self) -> bool {
        self.guest_state().join(secmpi_qemu::STATE_MARK).exists()
    }

    /// Whether Hafnium boards were made and not yet taken down, even if they are off.
    pub fn has_boards(&self) -> bool {
        let state = self.board_state();
        state.join(Self::NODES).exists() || secmpi_hafnium::board_directory(&state, 1).exists()
    }

    /// Whether `secmpi vm up` made its nodes.
    pub fn is_supervised(&self) -> bool {
        self.has_guests() || self.has_boards()
    }

    /// The state directory of the nodes' supervisor, if that was started on this machine.
    pub(super) fn local_supervisor(&self) -> Option<PathBuf> {
        if self.has_local_guests() {
            Some(self.guest_state())
        } else if self.has_boards() {
            Some(self.board_state())
        } else {
            None
        }
    }

    /// The hosts of its guests, unless they were started on this machine.
    pub fn other_hosts(&self) -> Result<Option<Vec<HostRecord>>> {
        let Some(record) = self.hosts_record()? else { return Ok(None) };
        ensure!(record.exists(), "its guests were started by another user, or from another machine");
        let hosts = json_file::read(&record, RECORD_VERSION)?["hosts"].take();
        Ok(Some(serde_json::from_value(hosts)?))
    }

    /// The path of the user's record of the other hosts, if there are any.
    pub fn hosts_record(&self) -> Result<Option<PathBuf>> {
        let pointer = self.guest_state().join(HOSTS_POINTER);
        if !pointer.exists() {
            return Ok(None);
        }
        let id = json_file::read(&pointer, RECORD_VERSION)?["id"].take();
        let id = hex::serde::deserialize(id).context("its ID is malformed")?;
        record_path(id).map(Some)
    }

    /// Records other hosts, before anything is made on them.
    pub fn record_hosts(&self, id: [u8; 8], hosts: &[&HostRecord]) -> Result<()> {
        let mut private_directory = DirBuilder::new();
        private_directory.mode(0o700);
        let state = self.guest_state();
        private_directory.create(&state).with_context(|| format!("cannot create {}", state.display()))?;
        let record = record_path(id)?;
        private_directory.recursive(true).create(record.parent().expect("it is in a directory"))?;
        json_file::write(&record, &json!({ "version": RECORD_VERSION, "hosts": hosts }))?;
        json_file::write(&state.join(HOSTS_POINTER), &json!({ "version": RECORD_VERSION, "id": hex::encode(id) }))
    }
}

/// A record holds the commands that log in. A cluster directory may come from someone else, so it is not kept there.
fn record_path(id: [u8; 8]) -> Result<PathBuf> {
    Ok(secmpi_config::home()?.join(format!("vms/{}.json", hex::encode(id))))
}
