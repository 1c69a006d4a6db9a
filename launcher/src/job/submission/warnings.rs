//! The warnings of the background process that starts a submitted job. It has no terminal, so its standard error goes
//! to a file, and `secmpi attach` and `secmpi status` show the warnings from there.
//!
//! One process starts all tasks of an array. Each task has a link to its file, which so goes with the last of them.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek};
use std::path::PathBuf;

use anyhow::{Context, Result};
use secmpi_wire::JobId;

use crate::console::{by_message, note};
use crate::lock_file;

const WARNING: &str = "secmpi: warning: ";

fn path(job: JobId) -> Result<PathBuf> {
    Ok(secmpi_config::home()?.join("submissions").join(format!("{job}.log")))
}

/// Makes the file for a process that is to start these jobs. There is none if there is no job.
pub(super) fn create(jobs: &[JobId]) -> Result<Option<File>> {
    let Some((&first, others)) = jobs.split_first() else { return Ok(None) };
    // These are of a process that was killed before the start.
    jobs.iter().copied().for_each(remove);
    let file = lock_file::open(&path(first)?)?;
    for &job in others {
        let link = path(job)?;
        fs::hard_link(path(first)?, &link).with_context(|| format!("cannot make {}", link.display()))?;
    }
    Ok(Some(file))
}

pub(in crate::job) fn remove(job: JobId) {
    let Ok(path) = path(job) else { return };
    match fs::remove_file(&path) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            note(format_args!("warning: cannot remove {}: {error}", path.display()));
        }
        _ => {}
    }
}

/// A line for each warning about these jobs, headed by the jobs that it is about.
pub(in crate::job) fn show_for_all(jobs: impl Iterator<Item = JobId>) {
    let each = Vec::from_iter(jobs.map(|job| (format!("{job:.8}"), Warnings::of(job).take_unshown())));
    let lines = each.iter().flat_map(|(id, warnings)| warnings.iter().map(|text| (id.as_str(), text.clone())));
    for line in by_message(lines) {
        note(format_args!("warning: job {line}"));
    }
}

/// The warnings about one job. They can still be read after the job has been removed.
pub(in crate::job) struct Warnings {
    file: Option<File>,
    shown: HashSet<String>,
}

impl Warnings {
    pub fn of(job: JobId) -> Self {
        Self { file: path(job).ok().and_then(|path| File::open(path).ok()), shown: HashSet::new() }
    }

    /// Shows each warning that this has not shown yet.
    pub fn show(&mut self) {
        for text in self.take_unshown() {
            note(format_args!("warning: {text}"));
        }
    }

    fn take_unshown(&mut self) -> Vec<String> {
        let Some(file) = &mut self.file else { return Vec::new() };
        let mut log = Vec::new();
        if let Err(error) = file.rewind().and_then(|()| file.read_to_end(&mut log)) {
            return vec![format!("cannot read what the job's background process has said: {error}")];
        }
        let log = String::from_utf8_lossy(&log);
        let warnings = log.lines().filter_map(|line| line.strip_prefix(WARNING)).map(String::from);
        warnings.filter(|text| self.shown.insert(text.clone())).collect()
    }
}
