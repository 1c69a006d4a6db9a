//! While the owner is away, each node carries the next one's evidence to the job's attestation service.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use secmpi_attest::{Error, Mandate, Policy, Request, Response, Session, Start, Step, Verifier};
use secmpi_node::Observation;
use secmpi_proto::frame::receive;
use secmpi_proto::peer::{AttestationRequest, Evidence};
use secmpi_proto::plan::Attestation;
use secmpi_proto::session::SessionKind;
use secmpi_proto::status::Phase;
use secmpi_proto::stdio::Bytes;
use secmpi_session::{Connection, Pipe, reply};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::peers;
use super::state::Job;

/// In seconds. An attempt that an outage spoils is simply made again at the next interval.
const PATIENCE: u32 = 20;

pub(super) async fn keep_attesting(job: Rc<Job>) -> Result<()> {
    let admission = job.admission()?;
    let Some(attestation) = &admission.plan.attestation else { return Ok(()) };
    let subject = (admission.node + 1) % admission.plan.nodes.len();
    let name = admission.name(subject);
    while job.phase() < Phase::Ending {
        sleep(Duration::from_secs(attestation.interval)).await;
        if job.driver().is_some() || job.phase() != Phase::Running {
            continue;
        }
        match attest(&job, attestation, subject).await {
            Ok(()) => job.observe(Observation::Unattested(None)),
            Err(error) if is_refusal(&error) => job.fail(format!("{name} failed to attest again: {error:#}")),
            // The nodes may have no way to the service. The owner attests them before it accepts anything.
            Err(error) => {
                let why = format!("{} cannot have {name} attested: {error:#}", admission.own_name());
                tracing::warn!("{why}");
                job.observe(Observation::Unattested(Some(why)));
            }
        }
    }
    Ok(())
}

fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Refused(_) | Error::Collect(_) | Error::Unlisted(_)))
}

async fn attest(job: &Job, attestation: &Attestation, subject: usize) -> Result<()> {
    let admission = job.admission()?;
    let (signature, _) = *attestation.nodes.get(admission.node).context("it has no mandate")?;
    let (_, is_standing) = *attestation.nodes.get(subject).context("it has no mandate")?;
    let mandate = Mandate { owner: job.owner, job: job.id, signature };
    let service = attestation.service.clone();
    let policy = Policy::parse(&attestation.policy)?;
    let key = job.key.clone();
    let verifier = spawn_blocking(move || Verifier::deputy(&service, policy, key, mandate)).await??;

    // A session of its own, so that the evidence is bound to the very connection that it arrives on.
    let carrier = peers::dialler(job, subject)?.into_dial()().await?;
    let session = Session { job: job.id, owner: job.owner, node: carrier.peer, exporter: carrier.binding };
    let pipe = secmpi_session::dial_once(SessionKind::Attestation, PATIENCE, carrier);
    let (link, _) = Connection::client(pipe.clone());

    let name = admission.name(subject).to_owned();
    let start = if is_standing { Start::AtBoot } else { Start::AfterBoot };
    let runtime = Handle::current();
    let appraisal = spawn_blocking(move || {
        let mut request = verifier.begin(&name, &session, start)?;
        loop {
            let response = runtime.block_on(link.call(Evidence(Bytes(request.to_bytes()))))?;
            match verifier.advance(&name, &Response::from_bytes(&response.0)?)? {
                Step::Ask(next) => request = next,
                Step::Admitted(_) => return Ok(()),
            }
        }
    });
    let result = appraisal.await;
    pipe.close("the attestation is over");
    result?
}

/// Answers another node's questions, in a session whose connection has this `exporter`.
pub(crate) async fn answer(job: Rc<Job>, pipe: Pipe, exporter: [u8; 32]) -> Result<()> {
    let session = Session { job: job.id, owner: job.owner, node: job.key.public(), exporter };
    let (_link, mut incoming) = Connection::server(pipe);
    while let Some(mut stream) = incoming.recv().await {
        let AttestationRequest::Evidence(Evidence(request)) = receive(&mut stream).await?;
        let request = Request::from_bytes(&request.0)?;
        let attester = job.local.attester.clone();
        let response = spawn_blocking(move || attester.answer(&session, &request).to_bytes()).await?;
        reply::<Evidence>(&mut stream, Ok(Bytes(response))).await?;
    }
    Ok(())
}
