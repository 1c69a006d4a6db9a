//! In a VM that was started for one submitted job: the link to its host, which leads to the cluster's storage and
//! brings Slurm's `SIGTERM`. [`secmpi_proto::vm_host`] has the requests.
//!
//! The host is not trusted. It gets only ciphertext, and all that it can make the job do is stop, which shows in the
//! job's status.

use std::net::Ipv4Addr;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use rustix::process::{Signal, getpid, kill_process};
use secmpi_attest::Start;
use secmpi_node::Event;
use secmpi_node_runtime::spawn_logged;
use secmpi_proto::status::Phase;
use secmpi_proto::vm_host::{AdmitHost, AwaitStop, LINK_PORT_OFFSET, OpenVolumeStore};
use secmpi_proto::volume::Request;
use secmpi_session::{Connection, splice};
use tokio::net::TcpListener;

use super::state::Job;
use crate::one_peer::OnePeer;

/// Returns once the host can connect. `start` is how this agent was started.
pub(crate) async fn admit(job: &Rc<Job>, request: AdmitHost, start: Start) -> Result<()> {
    ensure!(start == Start::AtBoot, "this node is no VM, so it has no host to admit");
    let admission = job.admission()?;
    let agent_port = admission.plan.nodes[admission.node].port;
    let port = agent_port.checked_add(LINK_PORT_OFFSET).context("the agent's port leaves none for the VM's host")?;
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await;
    let listener = listener.with_context(|| format!("cannot listen for the VM's host on port {port}"))?;
    job.spawn("link to the host", link(job.clone(), listener, request));
    // The job's own tasks are cancelled when it is erased.
    spawn_logged("end of the VM", end_vm_after(job.clone()));
    Ok(())
}

async fn link(job: Rc<Job>, listener: TcpListener, request: AdmitHost) -> Result<()> {
    let accept = async move || {
        let (connection, _) = listener.accept().await?;
        connection.set_nodelay(true)?;
        Ok(connection)
    };
    // The port closes again as soon as the host is in.
    let pipe = OnePeer::new(job.key.clone(), request.key).sessions(accept).next().await;
    let (host, _) = Connection::server(pipe.context("the listener has ended")?);
    job.local.host.get_or_init(|| host.clone());
    if request.serves_volume {
        job.spawn("volume's store", use_hosts_volume_store(job.clone(), host.clone()));
    }

    host.call(AwaitStop).await?;
    tracing::info!("the VM's host has had SIGTERM");
    job.handle(Event::Stop);
    Ok(())
}

async fn use_hosts_volume_store(job: Rc<Job>, host: Connection) -> Result<()> {
    let volume = &job.local.volume;
    volume.carrier.replace(Some(host.pipe.clone()));
    let store = host.open(OpenVolumeStore).await?;
    let process = volume.process()?.open(&Request::UseOwnersStore, Vec::new()).await?;
    splice(process, store).await;
    Ok(())
}

/// After `SIGTERM` a standing agent ends as soon as no owner is with it. Its VM then stops, and the allocation ends.
async fn end_vm_after(job: Rc<Job>) -> Result<()> {
    job.until(Phase::Erased).await;
    Ok(kill_process(getpid(), Signal::TERM)?)
}
