//! Handing the owner a job's results and its receipt.

use std::path::{Path, PathBuf};

use anyhow::Result;
use secmpi_node::verdict::{Report, Verdict};
use secmpi_proto::status::Outcome;
use secmpi_stage::{Fetch, Results, State};

use super::reach::Job;
use super::{shares, volume};
use crate::console::note;
use crate::receipt;

pub(super) struct Delivered {
    pub outcome: Outcome,
    /// Something that was asked for did not come, and the nodes have other files that may be it.
    pub is_in_doubt: bool,
}

/// The nodes that answered, and still have their files.
pub(super) fn nodes_with_files(reports: &[Report]) -> Vec<usize> {
    (0..reports.len()).filter(|&node| reports[node].as_ref().is_ok_and(|status| !status.has_lost_files)).collect()
}

pub(super) async fn fetch(job: &Job, from: &[usize], patterns: &[PathBuf], state: State) -> Result<Results> {
    let (record, label) = (&job.record, &job.record.short_id());
    let (inputs, earlier, into) = (&record.staged_in, &record.staged_out, &record.results);
    let shared = &record.admission.shared;
    shares::check_before_fetch(into, patterns, shared)?;
    let check_directory = &|directory: &Path| shares::check_before_fetch(directory, &[], shared);
    let from = &Vec::from_iter(from.iter().copied().filter(|&node| node < secmpi_stage::Nodes::count(job)));
    let results =
        secmpi_stage::fetch(job, Fetch { from, patterns, inputs, earlier, into, check_directory, label, state })
            .await?;
    // What stays in a volume is not lost.
    Ok(if record.volume.is_some() { Results { left_behind: Vec::new(), ..results } } else { results })
}

/// After an error nothing is lost, and this can be done again.
pub(super) async fn deliver(job: &mut Job, reports: &[Report], verdict: Verdict) -> Result<Delivered> {
    let mut delivered = Delivered { outcome: verdict.outcome, is_in_doubt: false };
    volume::conclude(job, reports, &mut delivered.outcome).await?;
    let has_files = !job.record.stage_out.is_empty() || reports.iter().flatten().any(|one| one.uses_private_directory);
    if has_files && reports.iter().flatten().any(|status| status.was_started) {
        let state = match (verdict.is_settled, delivered.outcome.exit_status) {
            (false, _) => State::Unsettled,
            (true, 0) => State::Succeeded,
            (true, _) => State::Failed,
        };
        let results = fetch(job, &nodes_with_files(reports), &job.record.stage_out, state).await?;
        let unmatched =
            results.unmatched.iter().map(|path| format!("no node has a file that matches \"{}\"", path.display()));
        let shortfalls: Vec<String> =
            unmatched.chain(results.omitted.iter().map(|why| format!("not staged out: {why}"))).collect();
        shortfalls.iter().for_each(note);
        if !results.left_behind.is_empty() {
            note(format_args!(
                "no --stage-out names these files, so they are not fetched, and are erased with the job:\n  {}",
                results.left_behind.join("\n  ")
            ));
        }
        if let Some(first) = shortfalls.into_iter().next() {
            delivered.is_in_doubt = !results.left_behind.is_empty() || !results.omitted.is_empty();
            delivered.outcome.exit_status = delivered.outcome.exit_status.max(1);
            delivered.outcome.failure.get_or_insert(first);
        }
        job.record.staged_out = results.files;
    }
    let record = &job.record;
    if let Some(path) = &record.receipt {
        let (admission, outcome) = (&record.admission, &delivered.outcome);
        receipt::write(path, &job.owner, admission, outcome, &record.staged_in, &record.staged_out)?;
    }
    Ok(delivered)
}
