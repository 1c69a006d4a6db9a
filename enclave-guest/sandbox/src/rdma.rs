//! Devices that send from a process's memory, past any network namespace and any filter on sockets.

use std::path::PathBuf;

/// Verbs, Slingshot, Omni-Path, True Scale, Aries, BXI, and NVLink between nodes.
const PREFIXES: [&str; 7] = ["infiniband", "cxi", "hfi1", "ipath", "kgni", "bxi", "nvidia-caps-imex-channels"];

fn entries(directory: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let is_rdma = |name: &[u8]| PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()));
    entries.filter(|entry| is_rdma(entry.file_name().as_encoded_bytes())).map(|entry| entry.path()).collect()
}

pub(crate) fn devices() -> Vec<PathBuf> {
    entries("/dev")
}

/// Where libraries look for them.
pub(crate) fn classes() -> Vec<PathBuf> {
    entries("/sys/class")
}
