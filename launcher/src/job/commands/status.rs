//! `secmpi status`: what jobs are doing.

use std::process::ExitCode;

use anyhow::Result;
use futures_util::future::join_all;
use secmpi_proto::control::Role;
use secmpi_proto::text::{counted, size};

use crate::console::{block_on, note, print, print_result};
use crate::job::enrol;
use crate::job::record::Record;
use crate::job::returning::resume;
use crate::job::summary::{JobSummary, NodeSummary};
use crate::nodes::Links;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Show this job's nodes, ranks, time and traffic; the beginning of its ID will do [default: a line for each job]
    job: Option<String>,
    /// Print JSON: an object for the job that is named, or an array of all jobs
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let records = match args.job.as_deref() {
        Some(prefix) => vec![Record::find(Some(prefix))?],
        None => Record::files("")?.iter().map(|path| Record::load(path)).collect::<Result<_>>()?,
    };
    let jobs = summarise(records)?;
    match (args.job.is_some(), args.json) {
        (true, true) => _ = print_result(&serde_json::to_string_pretty(&jobs[0])?)?,
        (false, true) => _ = print_result(&serde_json::to_string_pretty(&jobs)?)?,
        (true, false) => details(&jobs[0]).iter().try_for_each(|line| print(line))?,
        (false, false) if jobs.is_empty() => note("there is no job"),
        (false, false) => jobs.iter().try_for_each(|job| print(&headline(job)))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn summarise(records: Vec<Record>) -> Result<Vec<JobSummary>> {
    enrol::allow_descriptors_for(records.iter().map(|record| record.nodes.len()).sum());
    let links = Links::new(secmpi_config::owner_key()?);
    block_on(async {
        let jobs = join_all(records.into_iter().map(|record| resume(record, &links, Role::Observer))).await;
        let summaries = jobs.iter().map(|(job, reports)| JobSummary::new(job, reports)).collect();
        links.leave().await;
        Ok(summaries)
    })
}

fn headline(job: &JobSummary) -> String {
    format!("{:.8}  {}  {}  {}  {}", job.id, job.started, counted(job.nodes.len(), "node"), job.level, job.condition)
}

fn details(job: &JobSummary) -> Vec<String> {
    let driver = if job.is_driven { "a secmpi command, which will fetch the results" } else { "none" };
    let mut lines = vec![
        headline(job),
        format!("time:      {}", duration(job.seconds_running)),
        format!(
            "ranks:     {} launched, {} running, {} ended well",
            job.ranks_launched, job.ranks_running, job.ranks_ended_well
        ),
        format!("sent:      {} by sectcp, {} by the private network", size(job.bytes_sectcp), size(job.bytes_private)),
        format!("driver:    {driver}"),
    ];
    if let Some(volume) = &job.volume {
        lines.push(match (&volume.snapshot, volume.snapshot_age_seconds) {
            (Some(id), Some(age)) => format!("snapshot:  {id:.8}, taken {} ago", duration(age)),
            _ => "snapshot:  none yet by this job".into(),
        });
    }
    lines.push(String::new());
    let heading = ["NODE", "LEVEL", "STATE", "RANKS", "SECTCP", "PRIVATE NETWORK"].map(String::from);
    lines.extend(table([heading].into_iter().chain(job.nodes.iter().map(row)).collect()));
    lines
}

fn row(node: &NodeSummary) -> [String; 6] {
    let [ranks, sectcp, private] = match &node.counts {
        Some(counts) => [counts.ranks_running.to_string(), size(counts.bytes_sectcp), size(counts.bytes_private)],
        None => ["-"; 3].map(String::from),
    };
    [node.name.clone(), node.level.to_string(), node.state.clone(), ranks, sectcp, private]
}

fn table<const COLUMNS: usize>(rows: Vec<[String; COLUMNS]>) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; COLUMNS] = std::array::from_fn(width);
    let line =
        |row: &[String; COLUMNS]| row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
    rows.iter().map(line).collect()
}

/// As hours, minutes and seconds, the way that Slurm shows a job's time.
fn duration(seconds: u64) -> String {
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}
