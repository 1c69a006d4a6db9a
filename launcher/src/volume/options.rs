//! The options of a job that say how it uses its volume.

use std::path::{Component, PathBuf};

use anyhow::{Result, ensure};

use super::path;

#[derive(clap::Args, Clone, Default)]
pub(crate) struct JobOptions {
    /// Write only below this directory of the volume, so that jobs with other directories can run at the same time
    #[arg(long, value_name = "DIR", requires = "volume", conflicts_with = "read_only")]
    pub write: Option<PathBuf>,
    /// Let --stage-in replace files in the volume that a job has changed, and bring back files that a job has removed
    #[arg(long, requires = "volume")]
    pub overwrite: bool,
    /// Let fsync in the volume return at once. A crash then loses what was written since the last snapshot
    #[arg(long, requires = "volume", conflicts_with = "read_only")]
    pub lazy_fsync: bool,
}

impl JobOptions {
    /// The directory to which the job is confined, as a path from the volume's top.
    pub fn directory(&self) -> Result<Option<PathBuf>> {
        let Some(given) = &self.write else { return Ok(None) };
        let stays_inside = given.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(
            stays_inside,
            "--write {given:?}: give a path from the volume's top, with no / at its start and no `..` in it"
        );
        ensure!(given.to_str().is_some(), "--write {given:?}: give a name in UTF-8");
        let directory = path::within(given)?;
        Ok(directory.parent().is_some().then_some(directory))
    }
}
