//! What the supervisor of an Arm cluster runs.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::machine::Board;

/// The supervisor's one argument, as JSON.
#[derive(Serialize, Deserialize)]
pub struct ClusterSpec {
    pub board: Board,
    /// The number of boards, which count from 1.
    pub nodes: u16,
    /// The names of each board's VMs.
    pub vms: Vec<String>,
}

/// Where a board's files are in a cluster's state directory.
pub fn board_directory(state: &Path, node: u16) -> PathBuf {
    state.join(format!("node{node}"))
}
