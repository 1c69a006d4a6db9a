//! Returning to the nodes of a job that has a record.

use std::process::ExitCode;

use anyhow::Result;
use futures_util::future::join_all;
use secmpi_node::verdict::Report;
use secmpi_proto::control::{Resume, Role};
use secmpi_proto::liveness::Loss;
use secmpi_proto::status::{Phase, Status};

use super::reach::Job;
use super::record::{self, Record, RecordedNode};
use super::{enrol, sealing};
use crate::console::block_on;
use crate::nodes::{Link, Links};

/// Returns to a job's nodes, each of which must prove the key that it was admitted with.
pub(super) async fn resume(record: Record, links: &Links, role: Role) -> (Job, Vec<Report>) {
    let mut reached = join_all(record.nodes.iter().map(|node| resume_node(&record, node, links, role))).await;

    // From another place a name may lead to another machine, which has no agent. If the job still runs on some node,
    // that node's own links will decide.
    let is_well = |status: &Status| status.phase == Phase::Running && status.silent.is_empty();
    if reached.iter().flatten().any(|(_, status)| is_well(status)) {
        for loss in reached.iter_mut().filter_map(|node| node.as_mut().err()) {
            *loss = Loss::Unreachable(loss.to_string());
        }
    }

    let connected = reached.iter().map(|node| node.clone().map(|(link, _)| link)).collect();
    let mut reports = Vec::from_iter(reached.into_iter().map(|node| node.map(|(_, status)| status)));
    let job = Job::new(record, links.owner.clone(), connected);
    // A driver reads what was sealed only when it has its turn. Once the results are fetched, there is nothing to read.
    let looks_at_seals = role == Role::Observer && job.record.outcome.is_none() && reports.iter().any(Result::is_err);
    if looks_at_seals && let Err(error) = sealing::read_sealed(&job, &mut reports).await {
        for loss in reports.iter_mut().filter_map(|report| report.as_mut().err()) {
            if let Loss::Exited(why) = loss {
                *loss = Loss::Unreachable(format!("{why}; {error:#}"));
            }
        }
    }
    (job, reports)
}

async fn resume_node(record: &Record, node: &RecordedNode, links: &Links, role: Role) -> Result<(Link, Status), Loss> {
    if record.version < record::VERSION {
        return Err(Loss::Unreachable("an older secmpi started the job: use that version to return to it".into()));
    }
    let link = links.resume(&node.name, &node.route, node.key, &node.addresses).await?;
    let reply = link.connection.call(Resume { job: record.admission.job, role }).await;
    let status = reply.map_err(|error| Loss::Unreachable(error.to_string()))?;
    Ok((link, status))
}

/// Runs `command` on a job, and then disconnects without erasing anything.
pub(super) fn with_job(
    record: Record,
    role: Role,
    command: impl AsyncFnOnce(Job, Vec<Report>) -> Result<u8>,
) -> Result<ExitCode> {
    enrol::allow_descriptors_for(record.nodes.len());
    let mut links = Links::new(secmpi_config::owner_key()?);
    links.patience = record.times.patience;
    links.consult_supervisors(record.supervised_by.as_deref());
    links.allowed = record.admission.allowed.iter().filter_map(|service| service.parse().ok()).collect();
    block_on(async {
        let (job, reports) = resume(record, &links, role).await;
        let code = command(job, reports).await;
        links.leave().await;
        Ok(code?.into())
    })
}

/// Runs `command` as an observer of one node, which is node 0 of the job that it gets. Never save that job's record.
pub(super) fn with_node(
    mut record: Record,
    node: usize,
    command: impl AsyncFnOnce(Job) -> Result<u8>,
) -> Result<ExitCode> {
    record.nodes = vec![record.nodes.swap_remove(node)];
    with_job(record, Role::Observer, async |job, reports| {
        anyhow::ensure!(reports[0].is_ok(), "{}", job.losses(&reports).join("\n"));
        command(job).await
    })
}
