//! Joining a job: the sandbox is made and furnished, and the services that its processes need are started.

use std::rc::Rc;

use anyhow::Result;
use secmpi_mesh::Router;
use secmpi_node::Observation;
use secmpi_proto::fabric;
use secmpi_proto::rank::SOCKETS;
use tokio::net::UnixStream;

use super::setup::{build, check_preloads, furnish};
use super::state::Job;
use super::{carrier, daemons, deputy, gpus, guard_events, peers, ranks, remote_shell, ways_out};
use crate::runtime::ACCEPT_PAUSE;
use crate::settings::Settings;
use crate::{facts, ssh};

/// Returns warnings for the owner.
pub(crate) async fn prepare(job: &Rc<Job>, settings: &Settings) -> Result<Vec<String>> {
    let warning_about_gpus = gpus::prepare().await;
    let (member, mut warnings) = build(job, settings).await?;
    warnings.extend(warning_about_gpus);
    let member = job.local.member.get_or_init(|| member);
    tracing::info!(isolation = ?job.local.isolation, has_private_network = member.router.is_some(), "made the sandbox");
    job.spawn("sandbox", watch_sandbox(job.clone()));
    if member.directory.starts_with(&member.plan.private_directory) && member.is_first() {
        job.observe(Observation::UsesPrivateDirectory);
    }

    furnish(member).await?;
    listen(job, "agent", ranks::serve).await?;
    listen(job, SOCKETS, ranks::hand_out_sockets).await?;
    listen(job, "launch", daemons::launch).await?;
    listen(job, ssh::SOCKET, remote_shell::serve_client).await?;
    listen(job, "events", guard_events::take).await?;
    match member.router.clone() {
        Some(router) => job.spawn("router", route(job.clone(), router)),
        None => listen(job, "channel", daemons::forward).await?,
    }
    if let Some(endpoints) = &member.plan.fabric {
        carrier::connect(job, endpoints).await?;
        listen(job, fabric::SOCKET, carrier::attach_rank).await?;
    }
    ways_out::open(job).await?;
    check_preloads(member).await?;

    job.spawn("attestation", deputy::keep_attesting(job.clone()));
    warnings.extend(facts::warnings(member.sandbox.inspect(&member.plan.private_directory).await?.is_memory));
    Ok(warnings)
}

async fn watch_sandbox(job: Rc<Job>) -> Result<()> {
    let member = job.local.member()?;
    let why = member.sandbox.lost().await;
    tracing::error!("the sandbox has ended");
    job.fail(format!("{} lost the job's sandbox: {why}", member.own_name()));
    Ok(())
}

async fn route(job: Rc<Job>, router: Router) -> Result<()> {
    let error = router.run(peers::Network(job.clone())).await;
    job.fail(format!("{} lost its private network: {error}", job.admission()?.own_name()));
    Err(error.into())
}

/// Serves a socket in the job's private directory, to the job's user alone.
async fn listen<F>(job: &Rc<Job>, name: &'static str, serve: fn(Rc<Job>, UnixStream) -> F) -> Result<()>
where
    F: Future<Output = Result<()>> + 'static,
{
    let member = job.local.member()?;
    let listener = member.sandbox.listen(name).await?;
    let user = member.user.clone();
    let served = job.clone();
    job.spawn(name, async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) if user.is_peer(&stream) => served.spawn(name, serve(served.clone(), stream)),
                Ok(_) => tracing::warn!(socket = name, "refused a connection of another user"),
                Err(error) => {
                    tracing::warn!(socket = name, %error, "cannot accept a connection");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    });
    Ok(())
}
