//! Attesting a job's nodes again: at the policy's interval, and whenever the owner returns.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use secmpi_attest::{Error, Policy, Verifier};
use secmpi_proto::control::JobRequest;
use secmpi_session::Health;
use secmpi_wire::{JobId, SigningKey};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::reach::{Absence, Job};
use crate::console::note;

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

/// A failure that says nothing about the node.
fn is_the_verifiers(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Service(_) | Error::Vendor(_)))
}

/// A node that is absent is left to whoever needs it. An attempt that an outage has spoilt does not count.
async fn attest(job: &Job, node: usize, verifier: &Verifier) -> Result<()> {
    let (id, start) = (job.record.admission.job, job.record.nodes[node].route.start());
    while let Ok(link) = job.link(node) {
        let pipe = &link.connection.pipe;
        if pipe.until(|health| *health == Health::Up).await.is_ok() {
            let outages = pipe.outages();
            let result = link.attest(verifier, job.name(node), id, start).await;
            if result.is_ok() || pipe.outages() == outages {
                return result.map(drop);
            }
        }
    }
    Ok(())
}

fn refusal(job: &Job, node: usize, error: &anyhow::Error) -> String {
    format!("{} failed to attest again: {error:#}", job.name(node))
}

/// Nothing of a node is accepted until it has passed. Returns the verifier, and for each node that failed, why.
pub(super) async fn on_return(job: &Job) -> Result<(Verifier, Vec<(usize, String)>)> {
    let (admission, service) = (&job.record.admission, job.record.service.clone());
    let verifier = verifier(
        service,
        Policy::parse(job.record.own_policy.as_ref().unwrap_or(&admission.policy))?,
        job.owner.clone(),
        admission.job,
    )
    .await?;
    let mut refused = Vec::new();
    for (node, result) in join_all(job.nodes().map(|node| attest(job, node, &verifier))).await.into_iter().enumerate() {
        match result {
            Err(error) if is_the_verifiers(&error) => return Err(error).context("cannot attest the nodes again"),
            Err(error) => refused.push((node, refusal(job, node, &error))),
            Ok(()) => {}
        }
    }
    Ok((verifier, refused))
}

/// Ends the job on a node, and takes nothing more from it.
pub(super) fn distrust(job: &Job, node: usize, why: &str) {
    job.tell(node, JobRequest::Finish(Some(why.into())));
    job.set_absent(node, Absence::Distrusted(why.into()));
}

/// Returns why a node is no longer admitted. A verifier that does not answer is waited for like a node.
pub(super) async fn keep_attesting(job: &Job, node: usize, verifier: &Verifier) -> String {
    let patience = Duration::from_secs(job.record.times.patience.into());
    let mut silent_since = None;
    loop {
        sleep(if silent_since.is_some() { SERVICE_PAUSE } else { verifier.interval() }).await;
        match (attest(job, node, verifier).await, silent_since) {
            (Ok(()), _) => silent_since = None,
            (Err(error), None) if is_the_verifiers(&error) => {
                note(format_args!(
                    "cannot attest {} again ({error:#}); waiting up to {} s",
                    job.name(node),
                    patience.as_secs()
                ));
                silent_since = Some(Instant::now());
            }
            (Err(error), Some(since)) if is_the_verifiers(&error) && since.elapsed() < patience => {}
            (Err(error), _) => {
                let why = refusal(job, node, &error);
                distrust(job, node, &why);
                return why;
            }
        }
    }
}
