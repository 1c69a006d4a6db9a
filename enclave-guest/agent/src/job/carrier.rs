//! The job's carrier on this node: a process outside the sandbox that holds the fabric's device, and no key.

use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use secmpi_node::Event;
use secmpi_proto::descriptors::send_descriptors;
use secmpi_proto::fabric::{Endpoint, ListFabrics, OpenFabric, Peers, Report, Task};
use secmpi_proto::frame::{receive, send};
use secmpi_sandbox::User;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::time::sleep;

use super::carrier_process::CarrierProcess;
use super::state::Job;

/// A link also fails when the carrier at its other end dies. That node gets this long to report the true cause.
const LINK_GRACE: Duration = Duration::from_secs(1);

pub(crate) async fn list(user: &User, request: ListFabrics) -> Result<Vec<String>> {
    let (process, providers) = CarrierProcess::start(user, request.environment, Task::List).await?;
    process.stop().await;
    Ok(providers)
}

pub(crate) async fn open(job: &Job, user: &User, request: OpenFabric) -> Result<Endpoint> {
    let (process, endpoint) = CarrierProcess::start(user, request.environment, Task::Open(request.choice)).await?;
    job.ensure_not_over()?;
    ensure!(job.local.carrier.set(process).is_ok(), "the node already has a carrier");
    Ok(endpoint)
}

/// Tells the carrier where the job's other nodes are, and from then on ends the job if it fails.
pub(super) async fn connect(job: &Rc<Job>, endpoints: &[Endpoint]) -> Result<()> {
    let admission = job.admission()?;
    ensure!(endpoints.len() == admission.roster.nodes.len(), "the plan's fabric does not fit the roster");
    let peers = Peers { endpoints: endpoints.to_vec(), node: admission.node, patience: admission.plan.times.patience };
    let mut requests = process(job)?.requests.lock().await;
    send(&mut *requests, &peers).await.context("the carrier has ended before the job began")?;
    job.spawn("carrier", watch(job.clone()));
    Ok(())
}

fn process(job: &Job) -> Result<&CarrierProcess> {
    job.local.carrier.get().context("the node has no carrier")
}

async fn watch(job: Rc<Job>) -> Result<()> {
    let admission = job.admission()?;
    let own_name = admission.own_name();
    let is_node = |node: usize| node < admission.roster.nodes.len();
    let process = process(&job)?;
    let mut reports = process.reports.lock().await;
    let failure = loop {
        match receive(&mut *reports).await {
            Ok(Report::Silence { node, is_silent }) if is_node(node) => {
                job.handle(Event::PeerSilence { node, is_silent });
            }
            Ok(Report::LinkFailed { node, why }) if is_node(node) => {
                sleep(LINK_GRACE).await;
                let peer = admission.name(node);
                break format!(
                    "{own_name} lost its link to {peer} on the fabric: {why}; try `fi_pingpong` between them"
                );
            }
            Ok(Report::Failed(why)) => break format!("the carrier of {own_name} has failed: {why}"),
            Ok(_) | Err(_) => break format!("the carrier of {own_name} has died ({})", process.stop().await),
        }
    };
    job.fail(failure);
    Ok(())
}

/// Passes a rank's connection on to the carrier, which answers it.
pub(super) async fn attach_rank(job: Rc<Job>, rank: UnixStream) -> Result<()> {
    let requests = process(&job)?.requests.lock().await;
    Ok(requests.async_io(Interest::WRITABLE, || send_descriptors(&*requests, &[rank.as_fd()])).await?)
}
