//! Finding the job that the user names, whether it has started or still waits in Slurm's queue.

use anyhow::{Result, bail};

use super::record::{self, Record};
use super::submission::record::Submission;

pub(super) enum Known {
    Started(Box<Record>),
    Queued(Box<Submission>),
}

/// The submissions whose IDs begin with `prefix`. For a moment a job has both records, and then the later one counts.
fn queued(prefix: &str) -> Result<Vec<Submission>> {
    let mut submissions = Submission::all(prefix)?;
    submissions.retain(|submission| record::path(submission.id).is_ok_and(|path| !path.exists()));
    Ok(submissions)
}

pub(super) fn all() -> Result<Vec<Known>> {
    let submissions = Submission::all("")?;
    let records: Vec<Record> = Record::files("")?.iter().map(|path| Record::load(path)).collect::<Result<_>>()?;
    let has_started = |submission: &Submission| records.iter().any(|record| record.admission.job == submission.id);
    let queued = Vec::from_iter(submissions.into_iter().filter(|submission| !has_started(submission)));
    let started = records.into_iter().map(|record| Known::Started(Box::new(record)));
    Ok(started.chain(queued.into_iter().map(|submission| Known::Queued(Box::new(submission)))).collect())
}

/// The one job whose ID begins with `prefix`.
pub(super) fn find(prefix: Option<&str>) -> Result<Known> {
    let mut submissions = queued(prefix.unwrap_or(""))?;
    let files = Record::files(prefix.unwrap_or(""))?;
    match (files.len() + submissions.len(), prefix) {
        (0, None) => bail!("there is no job; `secmpi run` starts one"),
        (0, Some(prefix)) => bail!("there is no job {prefix}; `secmpi status` lists them"),
        (1, _) => {}
        (count, _) => bail!(
            "that could be any of {count} jobs: give the ID of the one that you mean, which `secmpi status` lists"
        ),
    }
    Ok(match submissions.pop() {
        Some(submission) => Known::Queued(Box::new(submission)),
        None => Known::Started(Box::new(Record::load(&files[0])?)),
    })
}

/// The same, for a command that needs the job's nodes.
pub(super) fn find_started(prefix: Option<&str>) -> Result<Record> {
    match find(prefix)? {
        Known::Started(record) => Ok(*record),
        Known::Queued(submission) => {
            bail!("job {0} has not started; `secmpi status {0}` says why", submission.short_id())
        }
    }
}
