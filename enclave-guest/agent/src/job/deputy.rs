//! While the owner is away, each node carries the next one's evidence to the job's attestation service.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use secmpi_attest::{Error, Mandate, Policy, Request, Response, Session, Start, Step, Verifier};
use secmpi_mesh::Dialler;
use secmpi_proto::control::Bytes;
use secmpi_proto::frame::receive;
use secmpi_proto::plan::Attestation;
use secmpi_proto::session::Kind;
use secmpi_proto::status::Phase;
use secmpi_session::{ConnectError, Connection, Pipe, reply};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::state::Job;

/// In seconds. An attempt that an outage spoils is simply made again at the next interval.
const PATIENCE: u32 = 60;

/// `dialler` leads to the node `subject`.
pub(super) async fn keep_attesting(job: Rc<Job>, subject: usize, dialler: impl Fn() -> Dialler) -> Result<()> {
    let member = job.member()?;
    let Some(attestation) = &member.plan.attestation else { return Ok(()) };
    while job.phase() < Phase::Ending {
        sleep(Duration::from_secs(attestation.interval)).await;
        if job.driver().pipe.is_up() || job.phase() != Phase::Running {
            continue;
        }
        let (name, result) = (member.name(subject), attest(&job, attestation, subject, dialler()).await);
        match result.as_ref().map_err(|error| (error.downcast_ref(), error)) {
            Err((Some(Error::Refused(_) | Error::Collect(_) | Error::Unlisted(_)), error)) => {
                job.end(Some(format!("{name} failed to attest again: {error:#}")));
            }
            // The nodes may have no way to the service. The owner attests them before it accepts anything.
            _ => {
                let why =
                    result.err().map(|error| format!("{} cannot have {name} attested: {error:#}", member.own_name()));
                job.status.send_modify(|status| status.unattested = why);
            }
        }
    }
    Ok(())
}

async fn attest(job: &Job, attestation: &Attestation, subject: usize, dialler: Dialler) -> Result<()> {
    let member = job.member()?;
    let (signature, _) = *attestation.nodes.get(member.grant.node).context("it has no mandate")?;
    let (_, is_standing) = attestation.nodes.get(subject).context("it has no mandate")?;
    let mandate = Mandate { owner: job.owner, job: job.id, signature };
    let (service, policy, key) = (attestation.service.clone(), Policy::parse(&attestation.policy)?, job.key.clone());
    let verifier = spawn_blocking(move || Verifier::deputy(&service, policy, key, mandate)).await??;

    // A session of its own, so that the evidence is bound to the very connection that it arrives on.
    let carrier = dialler.into_dial()().await?;
    let session = Session { job: job.id, owner: job.owner, node: carrier.peer, exporter: carrier.binding };
    let never_again = || async { Err(ConnectError::Gone("the connection was cut".into())) }.boxed();
    let (link, _) = Connection::client(secmpi_session::dial(Kind::Attestation, PATIENCE, Some(carrier), never_again));
    let (name, start) = (member.name(subject).to_owned(), if *is_standing { Start::AtBoot } else { Start::AfterBoot });
    let (runtime, asked) = (tokio::runtime::Handle::current(), link.clone());
    let admitted = spawn_blocking(move || {
        let mut request = verifier.begin(&name, &session, start)?;
        loop {
            let (response, _): (Bytes, _) = runtime.block_on(asked.call(&Bytes(request.to_bytes())))?;
            match verifier.advance(&name, &Response::from_bytes(&response.0)?)? {
                Step::Ask(next) => request = next,
                Step::Admitted(_) => return Ok(()),
            }
        }
    });
    let admitted = admitted.await;
    link.pipe.close("the attestation is over");
    admitted?
}

/// Answers another node's questions, in a session whose connection has this `binding`.
pub(super) async fn answer(job: Rc<Job>, pipe: Pipe, binding: [u8; 32]) -> Result<()> {
    let session = Session { job: job.id, owner: job.owner, node: job.key.public(), exporter: binding };
    let (_link, mut incoming) = Connection::server(pipe);
    while let Some(mut stream) = incoming.recv().await {
        let (attester, request) = (job.attester.clone(), Request::from_bytes(&receive::<Bytes>(&mut stream).await?.0)?);
        let response = spawn_blocking(move || attester.answer(&session, &request).to_bytes()).await?;
        reply(&mut stream, anyhow::Ok(Bytes(response))).await?;
    }
    Ok(())
}
