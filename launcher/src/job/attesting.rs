//! Attesting a job's nodes again: at the policy's interval, and whenever the owner returns.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures_util::future::{join_all, select_all};
use secmpi_attest::{Error, Policy, Verifier};
use secmpi_proto::control::Finish;
use secmpi_proto::liveness::Loss;
use secmpi_proto::request::Refusal;
use secmpi_session::CallError;
use secmpi_wire::{JobId, SigningKey};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::reach::Job;
use crate::console::note;

/// The pause before a verifier that did not answer is asked again.
const SERVICE_PAUSE: Duration = Duration::from_secs(5);

pub(super) async fn verifier(
    service: Option<String>,
    policy: Policy,
    owner: Arc<SigningKey>,
    job: JobId,
) -> Result<Verifier> {
    Ok(match service {
        Some(service) => spawn_blocking(move || Verifier::remote(&service, policy, owner, job)).await??,
        None => Verifier::embedded(policy, owner, job)?,
    })
}

/// Whether this is a failure of the verifier's, which says nothing about the node.
fn is_verifier_failure(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Service(_) | Error::Vendor(_)))
}

/// Whether the node has refused because it no longer has the job. It may have another by now.
fn has_erased_the_job(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(CallError::Refused(Refusal::KeyRetired | Refusal::Busy(_) | Refusal::BusyForAnotherOwner))
    )
}

/// A node of a submitted job may have sealed its results first.
fn loss_by_erasing(job: &Job) -> Loss {
    let why = "its agent has erased the job".into();
    if job.record.allocation().is_some() { Loss::Exited(why) } else { Loss::Gone(why) }
}

/// A node that is lost is left to whoever needs it. An attempt that an outage has spoilt does not count.
async fn attest(job: &Job, node: usize, verifier: &Verifier) -> Result<()> {
    let id = job.record.admission.job;
    let start = job.record.nodes[node].route.start();
    while let Ok(link) = job.link(node) {
        let pipe = &link.connection.pipe;
        if pipe.until_up().await.is_err() {
            break;
        }
        let outages = pipe.outages();
        match link.attest(verifier, job.name(node), id, start).await {
            Ok(_) => break,
            Err(error) if pipe.outages() == outages => return Err(error),
            Err(error) => tracing::debug!(node = job.name(node), "an outage has spoilt an attestation: {error:#}"),
        }
    }
    Ok(())
}

fn refusal(job: &Job, node: usize, error: &anyhow::Error) -> String {
    format!("{} failed to attest again: {error:#}", job.name(node))
}

/// Nothing of a node is accepted until it has passed. Returns the verifier, and for each node that failed, why.
///
/// A node that has erased the job since this command reached it has not failed. It is lost from then on.
pub(super) async fn on_return(job: &Job) -> Result<(Verifier, Vec<(usize, String)>)> {
    let record = &job.record;
    let policy = Policy::parse(record.own_policy.as_ref().unwrap_or(&record.admission.policy))?;
    let verifier = verifier(record.service.clone(), policy, job.owner.clone(), record.admission.job).await?;
    let results = join_all(job.nodes().map(|node| attest(job, node, &verifier))).await;
    let mut refused = Vec::new();
    for (node, result) in results.into_iter().enumerate() {
        match result {
            Err(error) if is_verifier_failure(&error) => return Err(error).context("cannot attest the nodes again"),
            Err(error) if has_erased_the_job(&error) => {
                job.lose(node, loss_by_erasing(job));
            }
            Err(error) => refused.push((node, refusal(job, node, &error))),
            Ok(()) => {}
        }
    }
    Ok((verifier, refused))
}

/// For a command that only observes: it fails if a node does, and leaves the job to its driver.
pub(super) async fn require_all(job: &Job) -> Result<()> {
    let (_, refused) = on_return(job).await?;
    if let Some((_, why)) = refused.into_iter().next() {
        bail!(why);
    }
    Ok(())
}

/// Takes nothing more from a node. The job's driver also ends the job there.
pub(super) fn distrust(job: &Job, node: usize, why: &str, is_driving: bool) -> Loss {
    if is_driving {
        job.tell(node, Finish { failure: Some(why.into()), gone: Vec::new() });
    }
    job.distrust(node, why)
}

/// Returns the first node that is no longer admitted, and why.
pub(super) async fn keep_attesting(job: &Job, verifier: &Verifier) -> (usize, String) {
    let each = job.nodes().map(|node| Box::pin(keep_attesting_node(job, node, verifier)));
    let (why, node, _) = select_all(each).await;
    (node, why)
}

/// A verifier that does not answer is waited for like a node.
async fn keep_attesting_node(job: &Job, node: usize, verifier: &Verifier) -> String {
    let patience = job.record.times.patience;
    let mut failing_since: Option<Instant> = None;
    loop {
        sleep(if failing_since.is_some() { SERVICE_PAUSE } else { verifier.interval() }).await;
        let Err(error) = attest(job, node, verifier).await else {
            failing_since = None;
            continue;
        };
        let is_out_of_patience = failing_since.is_some_and(|since| since.elapsed().as_secs() >= patience.into());
        if !is_verifier_failure(&error) || is_out_of_patience {
            return refusal(job, node, &error);
        }
        if failing_since.is_none() {
            note(format_args!("cannot attest {} again ({error:#}); waiting up to {patience} s", job.name(node)));
            failing_since = Some(Instant::now());
        }
    }
}
