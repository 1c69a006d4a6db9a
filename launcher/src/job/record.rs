//! What the owner knows of a job. It is kept in the `jobs` directory for as long as a node may hold the job.

use std::fs::{self, DirBuilder};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use secmpi_node::verdict::ProgramKind;
use secmpi_proto::plan::Times;
use secmpi_proto::status::Outcome;
use secmpi_stage::File;
use secmpi_wire::{JobId, PublicKey};
use serde::{Deserialize, Serialize};

use super::sealed::{SealedNode, SealedStore};
use crate::console::note;
use crate::nodes::{Allocation, Route};
use crate::receipt::Admission;
use crate::volume::Lease;
use secmpi_config::json_file;

pub(super) const VERSION: u64 = 3;

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub version: u64,
    pub admission: Admission,
    pub nodes: Vec<RecordedNode>,
    /// The cluster directory of the nodes, if they are VMs that secmpi has started.
    #[serde(default)]
    pub supervised_by: Option<PathBuf>,
    pub is_mpirun: bool,
    /// mpirun is only asked something, such as its version, and launches no rank.
    #[serde(default)]
    pub is_query: bool,
    /// The program runs on a terminal of its node.
    #[serde(default)]
    pub has_terminal: bool,
    /// Its input came from a terminal, so another can take that one's place.
    #[serde(default)]
    pub reads_terminal: bool,
    /// The attestation service that admitted the nodes.
    #[serde(default)]
    pub service: Option<String>,
    /// The owner's policy, if it counts beside a service's.
    #[serde(default)]
    pub own_policy: Option<String>,
    #[serde(default = "default_times")]
    pub times: Times,
    #[serde(default)]
    pub volume: Option<Lease>,
    pub staged_in: Vec<File>,
    pub stage_out: Vec<PathBuf>,
    /// What the owner already has.
    pub staged_out: Vec<File>,
    /// Where results go: the directory that the job was started from.
    pub results: PathBuf,
    pub receipt: Option<PathBuf>,
    /// Set once the owner has everything, and the job only waits to be erased.
    pub outcome: Option<Outcome>,
    /// The program never started, so the job has no results and no receipt.
    #[serde(default)]
    pub was_abandoned: bool,
    /// Where the nodes of a submitted job leave their output and results.
    #[serde(default)]
    pub sealed_store: Option<SealedStore>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct RecordedNode {
    pub name: String,
    pub route: Route,
    pub key: PublicKey,
    /// Where its agent has said that it listens, if it has.
    #[serde(default)]
    pub addresses: Vec<SocketAddr>,
    /// Why nothing that it has sealed is accepted.
    #[serde(default)]
    pub distrusted: Option<String>,
}

fn default_times() -> Times {
    Times::DEFAULT
}

fn directory() -> Result<PathBuf> {
    Ok(secmpi_config::home()?.join("jobs"))
}

pub(super) fn path(job: JobId) -> Result<PathBuf> {
    Ok(directory()?.join(format!("{job}.json")))
}

impl Record {
    pub fn short_id(&self) -> String {
        format!("{:.8}", self.admission.job)
    }

    pub fn names(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.name.clone()).collect()
    }

    /// The Slurm job that the owner has submitted for this job, if it has.
    pub fn allocation(&self) -> Option<&Allocation> {
        match &self.nodes.first()?.route {
            Route::Submitted { allocation, .. } => Some(allocation),
            _ => None,
        }
    }

    /// What each node has sealed, if it has.
    pub async fn read_sealed(&self) -> Result<Vec<Option<Arc<SealedNode>>>> {
        match (&self.sealed_store, self.allocation()) {
            (Some(store), Some(allocation)) => {
                store.read(allocation, self.nodes.iter().map(|node| node.key).collect()).await
            }
            _ => Ok(vec![None; self.nodes.len()]),
        }
    }

    pub fn program_kind(&self) -> ProgramKind {
        match (self.is_mpirun, self.is_query) {
            (true, false) => ProgramKind::Mpirun,
            (true, true) => ProgramKind::MpirunQuery,
            (false, _) => ProgramKind::Shell,
        }
    }

    pub fn save(&self) -> Result<()> {
        let directory = directory()?;
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
            json_file::write(&path(self.admission.job)?, self)
        };
        write().with_context(|| {
            format!("cannot record the job in {}: make room, or set SECMPI_HOME to another place", directory.display())
        })
    }

    /// False once another command has seen the job to its end.
    pub fn is_saved(&self) -> bool {
        path(self.admission.job).is_ok_and(|path| path.exists())
    }

    /// Whether the job has yet to unlock a volume.
    pub fn holds_volume(&self) -> bool {
        self.admission.volume.as_ref().is_some_and(|volume| volume.after.is_none())
    }

    pub fn forget(&self) {
        if let Some(Err(error)) = self.volume.as_ref().filter(|_| self.holds_volume()).map(Lease::release) {
            note(format_args!("warning: cannot unlock the volume: {error:#}"));
        }
        let _ = path(self.admission.job).map(fs::remove_file);
    }

    pub fn load(path: &Path) -> Result<Self> {
        let value = json_file::read(path, VERSION)?;
        serde_json::from_value(value).with_context(|| format!("{} is damaged", path.display()))
    }

    /// The files of the recorded jobs whose IDs begin with `prefix`.
    pub fn files(prefix: &str) -> Result<Vec<PathBuf>> {
        let entries = fs::read_dir(directory()?).into_iter().flatten().flatten();
        let matches = |name: &str| name.starts_with(prefix) && name.ends_with(".json");
        let mut files: Vec<_> =
            entries.filter(|entry| matches(&entry.file_name().to_string_lossy())).map(|entry| entry.path()).collect();
        files.sort();
        Ok(files)
    }
}
