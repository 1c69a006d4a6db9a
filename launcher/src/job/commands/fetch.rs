//! `secmpi fetch`: copying files from a job, which goes on.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use secmpi_proto::control::Role;
use secmpi_stage::{Paths, State};

use crate::job::lookup::find_started;
use crate::job::returning::with_job;
use crate::job::{attesting, delivery, volume};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The job's ID, or its first few characters
    job: String,
    /// The paths or patterns to copy, relative to the job's private working directory or its volume
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// Write the files to this directory [default: the one in which the job was started]
    #[arg(long, value_name = "DIR")]
    results: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let mut record = find_started(Some(&args.job))?;
    if let Some(results) = args.results {
        record.results = std::path::absolute(results)?;
    }
    let patterns = Paths::check(&[], &args.paths)?.outputs;
    with_job(record, Role::Observer, async |job, reports| {
        let mut shortfalls = job.losses(&reports);
        ensure!(reports.iter().any(Result::is_ok), "{}", shortfalls.join("\n"));
        attesting::require_all(&job).await?;
        if reports[0].as_ref().is_ok_and(|first| first.waits_for_store) {
            volume::offer_store(&job, false)?;
        }

        let with_files = delivery::nodes_with_files(&reports);
        let results = delivery::fetch(&job, &with_files, &patterns, State::Unsettled).await?;
        let without_files = job.nodes().filter(|node| reports[*node].is_ok() && !with_files.contains(node));
        shortfalls.extend(without_files.map(|node| format!("{} lost the job's sandbox", job.name(node))));
        shortfalls.extend(
            results.unmatched.iter().map(|path| format!("no node has a file that matches \"{}\"", path.display())),
        );
        shortfalls.extend(results.omitted);
        ensure!(shortfalls.is_empty(), "{}", shortfalls.join("\n"));
        Ok(0)
    })
}
