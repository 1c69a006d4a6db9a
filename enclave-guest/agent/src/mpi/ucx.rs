//! Everything that UCX is told. A site's `ucx.conf` names transports and devices that a job does not have.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::statvfs;
use secmpi_proto::plan::Plan;
use secmpi_proto::rank::ALL_TRANSPORTS;

use super::needs::Needs;

/// sectcp tells this from a user's `all`.
const ALL_DEVICES: &str = "all,";
/// UCX takes over 4 MiB of `/dev/shm` for each rank, and Docker gives 64. System V's shared memory has no such limit.
const MIN_SHM: u64 = 1 << 30;
const MAX_SETTINGS_FILE: u64 = 4 << 20;

/// The settings of the site's files. Variables override them, so a file that is not found here does no harm.
pub(super) struct Site(HashMap<String, String>);

impl Site {
    /// In UCX's order, in which a later file wins.
    pub fn read(plan: &Plan, mpirun: &Path) -> Result<Self> {
        let chosen = plan.environment.iter().find(|(name, _)| name == "UCX_CONFIG_DIR").map(|(_, path)| path.into());
        let beside_mpi = mpirun.ancestors().nth(2).map(|prefix| prefix.join("etc/ucx"));
        let places: [Option<PathBuf>; _] =
            [Some("/etc/ucx".into()), beside_mpi, std::env::home_dir(), chosen, plan.directory.clone()];
        let mut all = HashMap::new();
        for path in places.into_iter().flatten().map(|place| place.join("ucx.conf")) {
            let is_readable = File::open(&path).is_ok() && !path.is_dir();
            if is_readable {
                let bytes = secmpi_config::files::read_at_most(&path, MAX_SETTINGS_FILE)?;
                all.extend(settings(&String::from_utf8_lossy(&bytes)));
            }
        }
        Ok(Self(all))
    }

    /// `UCX_TLS` outside containers. A list that only denies some transports still holds.
    pub fn transports(&self, has_own_shm: bool) -> String {
        let denied =
            self.0.get("UCX_TLS").and_then(|list| list.strip_prefix('^')).filter(|list| !list.contains("sectcp"));
        let is_cramped = || statvfs("/dev/shm").is_ok_and(|shm| shm.f_bavail * shm.f_frsize < MIN_SHM);
        match Vec::from_iter(denied.into_iter().chain((!has_own_shm && is_cramped()).then_some("posix"))).join(",") {
            none if none.is_empty() => "all".into(),
            list => format!("^{list}"),
        }
    }

    pub fn needs(&self, plan: &Plan, node: usize) -> Needs {
        let is_here = |name: &str| plan.nodes[node].addresses.iter().any(|address| address.device == name);
        let devices = self.0.get("UCX_NET_DEVICES").filter(|list| list.split(',').any(is_here));
        let defaults = vec![
            // Ranks in user namespaces of their own cannot open each other's descriptors.
            ("UCX_POSIX_USE_PROC_LINK", "n".into()),
            ("UCX_TLS", ALL_TRANSPORTS.to_string_lossy().into()),
            ("UCX_NET_DEVICES", devices.map_or(ALL_DEVICES, |list| list).into()),
        ];
        // A rank that is killed while UCX sets up shared memory leaves a file, which must go with the job.
        let directory = Some(&plan.private_directory).filter(|directory| directory.starts_with("/dev/shm"));
        let forced =
            Vec::from_iter(directory.map(|path| ("UCX_POSIX_DIR".into(), path.join("session").display().to_string())));
        Needs { forced, defaults, ..Needs::default() }
    }
}

fn settings(text: &str) -> Vec<(String, String)> {
    let setting = |line: &str| {
        let (name, value) = line.split_once('=')?;
        Some((name.trim().into(), value.split_whitespace().next()?.into()))
    };
    text.lines().filter_map(setting).collect()
}
