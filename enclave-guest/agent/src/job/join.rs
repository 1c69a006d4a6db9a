//! Joining a job: the roster is checked, the sandbox made and furnished, and the first node reached.

use std::rc::Rc;

use anyhow::{Result, ensure};
use secmpi_proto::plan::Plan;
use secmpi_proto::rank::SOCKETS;
use secmpi_proto::status::Phase;
use tokio::net::UnixStream;

use super::setup::{build, check_preloads, furnish};
use super::state::Job;
use super::{daemons, deputy, life, peers, ranks, ways_out};
use crate::facts;
use crate::runtime::ACCEPT_PAUSE;
use crate::settings::Settings;

/// Returns warnings for the owner.
pub(crate) async fn join(job: &Rc<Job>, plan: Plan, settings: &Settings) -> Result<Vec<String>> {
    let building = job.building.lock().await;
    ensure!(job.phase() == Phase::Claimed, "the node already has a roster");
    let (member, mut warnings) = build(job, plan, settings).await?;
    let member = job.member.get_or_init(|| member);
    drop(building);
    job.advance(Phase::Joined);
    job.spawn(life::live(job.clone()));
    if member.directory.starts_with(&member.plan.private_directory) && member.is_first() {
        job.status.send_modify(|status| status.uses_private_directory = true);
    }

    furnish(member).await?;
    listen(job, "agent", ranks::serve).await?;
    listen(job, SOCKETS, ranks::hand_out_sockets).await?;
    listen(job, "launch", daemons::launch).await?;
    listen(job, "events", daemons::take_event).await?;
    match member.router.clone() {
        Some(router) => {
            let (routed, name) = (job.clone(), member.own_name().to_owned());
            job.spawn(async move {
                let error = router.run(peers::Network(routed.clone())).await;
                routed.end(Some(format!("{name} lost its private network: {error}")));
            });
        }
        None => listen(job, "channel", daemons::carry).await?,
    }
    ways_out::open(job).await?;
    check_preloads(member).await?;
    if !member.is_first() {
        peers::link_to_first(job).await?;
    }
    let (next, caller) = ((member.grant.node + 1) % member.plan.nodes.len(), job.clone());
    job.spawn(deputy::keep_attesting(job.clone(), next, move || peers::dialler_with_detour(&caller, next)));
    warnings.extend(facts::warnings(member.sandbox.inspect(&member.plan.private_directory).await?.is_memory));
    Ok(warnings)
}

/// Serves a socket in the job's private directory, to the job's user alone.
async fn listen<F>(job: &Rc<Job>, name: &str, serve: fn(Rc<Job>, UnixStream) -> F) -> Result<()>
where
    F: Future<Output = Result<()>> + 'static,
{
    let member = job.member()?;
    let (listener, user, served) = (member.sandbox.listen(name).await?, member.user.clone(), job.clone());
    job.spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) if user.is_peer(&stream) => served.spawn(serve(served.clone(), stream)),
                Ok(_) => {}
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    });
    Ok(())
}
