//! What the owner knows of a job. For one that outlives the command, it is kept in the `jobs` directory.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use secmpi_channel::stage;
use secmpi_wire::{JobId, PublicKey};
use serde::{Deserialize, Serialize};

use crate::json_file;
use crate::nodes::Route;
use crate::receipt::{Admission, Outcome};

pub(super) const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    pub version: u64,
    pub admission: Admission,
    /// The nodes that hold the job.
    pub nodes: Vec<Node>,
    pub is_mpirun: bool,

    pub staged_in: Vec<stage::File>,
    pub stage_out: Vec<PathBuf>,
    /// What came from nodes that are already erased.
    pub staged_out: Vec<stage::File>,
    /// Where results go: the directory that the job was started from.
    pub results: PathBuf,
    pub receipt: Option<PathBuf>,
    /// Set once the program has ended and its output was shown.
    pub outcome: Option<Outcome>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Node {
    pub name: String,
    pub route: Route,
    pub key: PublicKey,
    pub directory: PathBuf,
    /// Whether it keeps the job without its owner.
    pub is_detached: bool,
}

fn directory() -> Result<PathBuf> {
    Ok(secmpi_attest::home()?.join("jobs"))
}

fn path(job: JobId) -> Result<PathBuf> {
    Ok(directory()?.join(format!("{job}.json")))
}

impl State {
    pub fn short_id(&self) -> String {
        format!("{:.8}", self.admission.job)
    }

    pub fn save(&self) -> Result<()> {
        let directory = directory()?;
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
        made.with_context(|| format!("cannot make {}", directory.display()))?;
        json_file::write(&path(self.admission.job)?, self)
    }

    pub fn forget(&self) {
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

    /// The one job whose ID begins with `prefix`.
    pub fn find(prefix: Option<&str>) -> Result<Self> {
        match (Self::files(prefix.unwrap_or(""))?.as_slice(), prefix) {
            ([file], _) => Self::load(file),
            ([], None) => bail!("there is no detached job"),
            ([], Some(prefix)) => bail!("there is no detached job {prefix}; `secmpi status` lists them"),
            (files, _) => bail!("that could be any of {} jobs: give its ID, from `secmpi status`", files.len()),
        }
    }
}
