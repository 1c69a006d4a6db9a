//! The state directories that earlier releases wrote. Such a cluster can be listed and taken down, but runs no job.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use secmpi_config::{read_text, versioned_toml};
use secmpi_hafnium::NodeLayout;

use super::listing::ListedVm;
use crate::nodes::ClusterDirectory;

/// 0.1.0 stored the description of the nodes, and booted them for each job.
const DESCRIPTION: &str = "node.toml";
/// 0.2.0 stored the state of each VM.
const STATES: &str = "states.json";
/// The supervisor of 0.2.0 holds a lock on this file, and ends when the file is gone.
const RUNNING: &str = "running";

/// Gives `None` unless an earlier release wrote the directory.
pub(super) fn vms(state: &Path) -> Result<Option<Vec<ListedVm>>> {
    if state.join(DESCRIPTION).exists() {
        described_vms(state).map(Some)
    } else if state.join(STATES).exists() {
        stored_vms(state).map(Some)
    } else {
        Ok(None)
    }
}

fn described_vms(state: &Path) -> Result<Vec<ListedVm>> {
    #[derive(serde::Deserialize)]
    struct Count {
        nodes: u8,
    }
    let count: Count = versioned_toml(&read_text(&state.join(ClusterDirectory::NODES))?, 1)?;
    let names = NodeLayout::vm_names(&read_text(&state.join(DESCRIPTION))?)?;
    let mut vms = Vec::new();
    for node in 1..=count.nodes {
        for name in &names {
            vms.push(ListedVm { name: format!("node{node}/{name}"), agent: None, address: None, stopped: None });
        }
    }
    Ok(vms)
}

fn stored_vms(state: &Path) -> Result<Vec<ListedVm>> {
    let text = read_text(&state.join(STATES))?;
    let mut vms: Vec<ListedVm> =
        serde_json::from_str(&text).context("its state is damaged; remove it with `secmpi vm down`")?;
    let is_running = File::open(state.join(RUNNING)).is_ok_and(|file| file.try_lock_shared().is_err());
    if !is_running {
        for vm in &mut vms {
            vm.agent = None;
        }
    }
    Ok(vms)
}

/// Returns when the boards are off, if a supervisor of 0.2.0 runs them.
pub(super) fn stop(state: &Path) -> Result<()> {
    let path = state.join(RUNNING);
    let running = match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        opened => opened?,
    };
    fs::remove_file(path)?;
    Ok(running.lock()?)
}
