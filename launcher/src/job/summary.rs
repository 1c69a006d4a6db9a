//! What a job is doing, from its record and its nodes' reports. `secmpi status --json` prints this as it stands.

use secmpi_node::verdict::{Report, judge};
use secmpi_proto::status::{DrivenBy, Outcome, Phase, Sealing, Status};
use secmpi_wire::{Assurance, JobId};
use serde::Serialize;

use super::reach::Job;
use crate::nodes::Route;

#[derive(Serialize)]
pub(super) struct JobSummary {
    pub id: JobId,
    pub started: String,
    pub level: Assurance,
    /// In words, such as "running" or "ended with status 0".
    pub condition: String,
    /// There is none until the job has ended.
    pub exit_status: Option<u8>,
    /// A command is with the job, and will fetch its results.
    pub is_driven: bool,
    pub seconds_running: u64,
    pub ranks_launched: u64,
    pub ranks_running: u64,
    pub ranks_ended_well: u64,
    pub bytes_sectcp: u64,
    pub bytes_private: u64,
    /// The provider of libfabric that carries sectcp's records. Without one, TCP does.
    pub fabric: Option<String>,
    pub volume: Option<VolumeSummary>,
    /// Of a job that was submitted with `--slurm`.
    pub login: Option<String>,
    pub slurm_job: Option<String>,
    pub array_index: Option<u32>,
    pub nodes: Vec<NodeSummary>,
}

#[derive(Serialize)]
pub(super) struct VolumeSummary {
    pub store: String,
    /// The last that this job has written.
    pub snapshot: Option<String>,
    pub snapshot_age_seconds: Option<u64>,
}

#[derive(Serialize)]
pub(super) struct NodeSummary {
    pub name: String,
    pub level: Assurance,
    /// The job's phase on the node, or "unreachable", or "gone".
    pub state: String,
    /// Why the node did not answer, if it did not.
    pub error: Option<String>,
    #[serde(flatten)]
    pub counts: Option<NodeCounts>,
}

#[derive(Serialize)]
pub(super) struct NodeCounts {
    pub ranks_running: u64,
    pub bytes_sectcp: u64,
    pub bytes_private: u64,
}

impl JobSummary {
    pub fn new(job: &Job, reports: &[Report]) -> Self {
        let admission = &job.record.admission;
        let statuses = || reports.iter().flatten();
        let sum = |count: fn(&Status) -> u64| statuses().map(count).fold(0, u64::saturating_add);
        let outcome = outcome(job, reports);
        let first = reports[0].as_ref().ok();
        let volume = admission.volume.as_ref().map(|volume| VolumeSummary {
            store: volume.store.clone(),
            snapshot: first.and_then(|first| first.volume.snapshot).map(hex::encode),
            snapshot_age_seconds: first.and_then(|first| first.seconds_since_snapshot),
        });
        let node = |node: usize| NodeSummary::new(job.name(node), admission.nodes[node].level, &reports[node]);
        let allocation = job.record.allocation();
        let slurm_job = match &job.record.nodes[0].route {
            Route::Submitted { slurm_job, .. } => Some(slurm_job.clone()),
            _ => None,
        };
        let exit_status = outcome.as_ref().map(|outcome| outcome.exit_status);
        let mut condition = outcome.map_or_else(|| condition_before_the_end(job, reports), describe);
        if let Some(Sealing::Failed(why)) =
            statuses().map(|status| &status.sealing).find(|it| matches!(it, Sealing::Failed(_)))
        {
            condition +=
                &format!("; its allocation waits for `secmpi attach`, since a node cannot seal its results: {why}");
        }
        Self {
            id: admission.job,
            started: admission.started.clone(),
            level: admission.level,
            exit_status,
            condition,
            is_driven: statuses().any(|status| status.driven_by != DrivenBy::Nobody),
            seconds_running: statuses().map(|status| status.seconds_running).max().unwrap_or(0),
            ranks_launched: sum(|status| status.ranks.launched),
            ranks_running: sum(|status| status.ranks.running),
            ranks_ended_well: sum(|status| status.ranks.ended_well),
            bytes_sectcp: sum(|status| status.traffic.sectcp),
            bytes_private: sum(|status| status.traffic.private_network),
            fabric: admission.fabric.clone(),
            volume,
            login: allocation.map(|allocation| allocation.gateway.destination.clone()),
            slurm_job,
            array_index: allocation.and_then(|allocation| allocation.task.array_index),
            nodes: job.nodes().map(node).collect(),
        }
    }
}

impl NodeSummary {
    fn new(name: &str, level: Assurance, report: &Report) -> Self {
        let state = match report {
            Ok(status) => format!("{:?}", status.phase).to_lowercase(),
            Err(loss) if loss.may_hold_results() => "unreachable".into(),
            Err(_) => "gone".into(),
        };
        let counts = report.as_ref().ok().map(|status| NodeCounts {
            ranks_running: status.ranks.running,
            bytes_sectcp: status.traffic.sectcp,
            bytes_private: status.traffic.private_network,
        });
        Self { name: name.into(), level, state, error: report.as_ref().err().map(ToString::to_string), counts }
    }
}

/// How the job has ended, if that is settled.
fn outcome(job: &Job, reports: &[Report]) -> Option<Outcome> {
    if let Some(outcome) = &job.record.outcome {
        return Some(outcome.clone());
    }
    let is_over = reports.iter().flatten().all(|status| status.phase >= Phase::Over);
    let has_failed = reports.iter().any(|report| match report {
        Ok(status) => status.failure.is_some(),
        Err(loss) => loss.fails_the_job(),
    });
    if !is_over && !has_failed {
        return None;
    }
    Some(judge(&job.record.names(), reports, job.record.program_kind(), None)?.outcome)
}

fn describe(outcome: Outcome) -> String {
    match outcome.failure {
        Some(failure) => format!("failed: {failure}"),
        None => format!("ended with status {}", outcome.exit_status),
    }
}

fn condition_before_the_end(job: &Job, reports: &[Report]) -> String {
    let statuses = || reports.iter().flatten();
    let losses = job.losses(reports);
    let silent = statuses().flat_map(|status| &status.silent).find(|node| job.nodes().contains(node));
    if !losses.is_empty() {
        format!("unreachable: {}", losses.join("; "))
    } else if let Some(&node) = silent {
        format!("running; {} is silent", job.name(node))
    } else if statuses().any(|status| status.waits_for_reader) {
        "waiting for `secmpi attach` to read its output".into()
    } else if statuses().any(|status| status.waits_for_store) {
        "running; it needs `secmpi attach` to reach its volume's store".into()
    } else if statuses().any(|status| status.was_stopped) {
        "stopping".into()
    } else if !statuses().any(|status| status.was_started) {
        "not started".into()
    } else if let Some(why) = statuses().find_map(|status| status.unattested.as_ref()) {
        format!("running; {why}")
    } else {
        "running".into()
    }
}
