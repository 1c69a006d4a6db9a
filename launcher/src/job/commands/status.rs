//! `secmpi status`: what jobs are doing.

use std::process::ExitCode;

use anyhow::Result;
use futures_util::future::join_all;
use secmpi_proto::control::Role;
use secmpi_proto::text::{counted, size};
use secmpi_wire::JobId;
use serde::Serialize;

use crate::console::{block_on, note, print, print_result};
use crate::job::enrol;
use crate::job::lookup::{self, Known};
use crate::job::returning::resume;
use crate::job::submission::waiting::{self, SubmissionSummary};
use crate::job::submission::warnings;
use crate::job::summary::{JobSummary, NodeSummary};
use crate::nodes::Links;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Show the nodes, ranks, time and traffic of the job with this ID, or with these first characters of it [default:
    /// one line for each job]
    job: Option<String>,
    /// Print JSON, which is an object if a job is named and otherwise an array of all jobs
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Summary {
    Started(Box<JobSummary>),
    Queued(SubmissionSummary),
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let known = match args.job.as_deref() {
        Some(prefix) => vec![lookup::find(Some(prefix))?],
        None => lookup::all()?,
    };
    let jobs = summarise(known)?;
    warnings::show_for_all(jobs.iter().map(Summary::id));
    match (args.job.is_some(), args.json, &jobs[..]) {
        (true, true, _) => _ = print_result(&serde_json::to_string_pretty(&jobs[0])?)?,
        (false, true, _) => _ = print_result(&serde_json::to_string_pretty(&jobs)?)?,
        (true, false, [Summary::Started(job)]) => details(job).iter().try_for_each(|line| print(line))?,
        (_, false, []) => note("there is no job; `secmpi run` starts one"),
        (_, false, _) => jobs.iter().try_for_each(|job| print(&job.headline()))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn summarise(known: Vec<Known>) -> Result<Vec<Summary>> {
    let size = |job: &Known| if let Known::Started(record) = job { record.nodes.len() } else { 1 };
    enrol::allow_descriptors_for(known.iter().map(size).sum());
    let links = Links::new(secmpi_config::owner_key()?);
    let summarise = async |job| match job {
        Known::Started(record) => {
            let (job, reports) = resume(*record, &links, Role::Observer).await;
            Ok(Summary::Started(Box::new(JobSummary::new(&job, &reports))))
        }
        Known::Queued(submission) => waiting::summarise(&submission).await.map(Summary::Queued),
    };
    block_on(async {
        let summaries = join_all(known.into_iter().map(summarise)).await;
        links.leave().await;
        summaries.into_iter().collect()
    })
}

impl Summary {
    fn id(&self) -> JobId {
        match self {
            Self::Started(job) => job.id,
            Self::Queued(job) => job.id,
        }
    }

    fn headline(&self) -> String {
        match self {
            Self::Started(job) => headline(job),
            Self::Queued(job) => {
                format!(
                    "{:.8}  {}  {}on {}  {}",
                    job.id,
                    job.submitted,
                    task(job.array_index),
                    job.login,
                    job.condition
                )
            }
        }
    }
}

fn headline(job: &JobSummary) -> String {
    let nodes = counted(job.nodes.len(), "node");
    format!("{:.8}  {}  {}{nodes}  {}  {}", job.id, job.started, task(job.array_index), job.level, job.condition)
}

/// A column that only the tasks of an array have.
fn task(array_index: Option<u32>) -> String {
    array_index.map(|index| format!("task {index}  ")).unwrap_or_default()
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
    lines.extend(job.fabric.iter().map(|provider| format!("fabric:    {provider}")));
    if let (Some(id), Some(login)) = (&job.slurm_job, &job.login) {
        lines.push(format!("Slurm job: {id} on {login}"));
    }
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
