//! What the owner knows of a job that has been submitted, and has no nodes yet. It is kept in the `submissions`
//! directory from before `sbatch` runs until the job has its own record, so no allocation is ever unknown.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use secmpi_config::json_file;
use secmpi_wire::JobId;
use serde::{Deserialize, Serialize};

use super::warnings;
use crate::console::note;
use crate::lock_file;
use crate::nodes::Allocation;

pub(super) const VERSION: u64 = 1;
const DIRECTORY: &str = "submissions";

#[derive(Serialize, Deserialize)]
pub(in crate::job) struct Submission {
    pub version: u64,
    /// The job will have it.
    pub id: JobId,
    pub submitted: String,
    pub allocation: Allocation,
    /// The command that is to start the job, so that another process can take the place of one that was killed.
    #[serde(with = "hex")]
    pub invocation: Vec<u8>,
    /// Why the job will never start.
    pub failure: Option<String>,
}

/// The process that holds this waits for a submission's allocation, and starts its job.
pub(in crate::job) struct Waiter {
    id: JobId,
    _lock: File,
}

fn path(id: JobId, extension: &str) -> Result<PathBuf> {
    Ok(secmpi_config::home()?.join(DIRECTORY).join(format!("{id}.{extension}")))
}

fn remove_file(path: Result<PathBuf>) {
    let removed = path.and_then(|path| match fs::remove_file(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    });
    if let Err(error) = removed {
        note(format_args!("warning: {error:#}"));
    }
}

impl Submission {
    pub fn short_id(&self) -> String {
        format!("{:.8}", self.id)
    }

    pub fn save(&self) -> Result<()> {
        lock_file::private_directory(DIRECTORY)?;
        json_file::write(&path(self.id, "json")?, self)
    }

    /// For a job that will never start.
    pub fn forget(id: JobId) {
        remove_file(path(id, "json"));
        warnings::remove(id);
    }

    /// For a job that now has its own record.
    pub fn retire(id: JobId) {
        remove_file(path(id, "json"));
    }

    /// `None` if it has been forgotten.
    pub fn load(id: JobId) -> Result<Option<Self>> {
        Self::read(&path(id, "json")?)
    }

    fn read(path: &Path) -> Result<Option<Self>> {
        let value = match json_file::read(path, VERSION) {
            Err(_) if !path.exists() => return Ok(None),
            value => value?,
        };
        serde_json::from_value(value).with_context(|| format!("{} is damaged", path.display()))
    }

    /// Those whose IDs begin with `prefix`, oldest first.
    pub fn all(prefix: &str) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for entry in fs::read_dir(secmpi_config::home()?.join(DIRECTORY)).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with(prefix) && name.ends_with(".json") {
                all.extend(Self::read(&entry.path())?);
            }
        }
        all.sort_by_key(|submission| (submission.submitted.clone(), submission.allocation.task.array_index));
        Ok(all)
    }
}

impl Waiter {
    /// `None` if another process waits for the job.
    pub fn try_take(id: JobId) -> Result<Option<Self>> {
        let lock = Self::open(id)?;
        Ok(lock_file::try_lock(&lock)?.then(|| Self { id, _lock: lock }))
    }

    /// Returns once no other process waits for the job.
    pub async fn take(id: JobId) -> Result<Self> {
        let lock = Self::open(id)?;
        lock_file::lock(&lock).await?;
        Ok(Self { id, _lock: lock })
    }

    fn open(id: JobId) -> Result<File> {
        lock_file::private_directory(DIRECTORY)?;
        lock_file::open(&path(id, "lock")?)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if path(self.id, "json").is_ok_and(|record| !record.exists()) {
            remove_file(path(self.id, "lock"));
        }
    }
}
