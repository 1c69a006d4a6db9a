//! The job's volume on this node: its mount, and its server if that is here.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use secmpi_node::Observation;
use secmpi_proto::control::{ServeStore, StoreAccess};
use secmpi_proto::frame;
use secmpi_proto::peer::OpenVolume;
use secmpi_proto::status::{Phase, VolumeStatus};
use secmpi_proto::stdio::Bytes;
use secmpi_session::{Pipe, Stream, accept_call, reply};
use secmpi_store::{Store, Ticket};
use secmpi_volume::{Mount, Server};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::spawn_blocking;

use super::state::Job;

/// Between a server and the mount on its own node.
const LOCAL_BUFFER: usize = 2 << 20;
/// How often a command that stands by to serve the store is considered.
const STANDBY: Duration = Duration::from_millis(500);

pub(crate) async fn mount(job: &Rc<Job>, ticket: Option<Bytes>) -> Result<StoreAccess> {
    let device = job.local.volume.device.take().context("the job has no volume to mount")?;
    let access = match ticket {
        Some(ticket) => start_server(job, frame::read(&mut &ticket.0[..], ticket.0.len())?).await?,
        None => StoreAccess::Direct,
    };
    if let Some(server) = job.local.volume.server.get().cloned() {
        let node = job.admission()?.node;
        let (near, far) = tokio::io::duplex(LOCAL_BUFFER);
        job.spawn("volume's server", async move {
            server.serve(node, far).await;
            Ok(())
        });
        attach(job, device, near).await?;
    } else {
        let first = job.link(0).context("there is no link to the first node")?;
        attach(job, device, first.open(OpenVolume).await?).await?;
    }
    tracing::info!("mounted the volume");
    Ok(access)
}

/// A node other than the first that cannot reach the store starts no server, and uses the first node's.
async fn start_server(job: &Rc<Job>, ticket: Ticket) -> Result<StoreAccess> {
    let member = job.local.member()?;
    let volume = &job.local.volume;
    let plan = member.plan.volume.context("the plan has no volume")?;
    let reached = if member.user.is_another() && ticket.address.is_directory() {
        // As root, it would read and write wherever an owner told it to.
        Err(anyhow!("its agent is not the job's user"))
    } else {
        let ticket = ticket.clone();
        spawn_blocking(move || ticket.reach()).await?
    };
    let (objects, access) = match reached {
        Ok(objects) => (objects, StoreAccess::Direct),
        Err(_) if !member.is_first() => return Ok(StoreAccess::Direct),
        Err(why) => (volume.relay.objects(), StoreAccess::ThroughOwner(format!("{why:#}"))),
    };
    volume.is_relayed.set(matches!(access, StoreAccess::ThroughOwner(_)));

    let store = spawn_blocking(move || Store::open(objects, &ticket)).await?.context("cannot open the volume")?;
    let server = volume.server.get_or_init(|| Server::new(store, plan.is_writable, member.plan.nodes.len()));
    job.spawn("volume's status", report_status(job.clone(), server.clone()));
    job.spawn(
        "volume's snapshots",
        keep_saving(job.clone(), server.clone(), Duration::from_secs(plan.interval.into())),
    );
    let server = server.clone();
    job.spawn("volume's writes", async move {
        server.drain().await;
        Ok(())
    });
    Ok(access)
}

async fn report_status(job: Rc<Job>, server: Rc<Server>) -> Result<()> {
    let mut changes = server.status();
    loop {
        let status = changes.borrow_and_update().clone();
        job.observe(Observation::Volume(status));
        changes.changed().await?;
    }
}

/// A job that never starts leaves the volume as it was, whatever was staged in.
async fn keep_saving(job: Rc<Job>, server: Rc<Server>, interval: Duration) -> Result<()> {
    job.until_started().await;
    let take_last_snapshot = async {
        job.until(Phase::Over).await;
        if server.finish().await.is_err() {
            // The owner asks for it again, and is then told why it fails.
            tracing::warn!("the volume's last snapshot has failed");
        }
    };
    tokio::join!(server.take_snapshots(interval), take_last_snapshot);
    Ok(())
}

async fn attach(job: &Rc<Job>, device: [OwnedFd; 2], stream: impl AsyncRead + AsyncWrite + 'static) -> Result<()> {
    let user = &job.local.member()?.user;
    let (mount, carry) = Mount::start(device, (user.uid, user.gid), stream).await.context("cannot serve the volume")?;
    let mounted = job.clone();
    job.spawn("volume's mount", async move {
        carry.await;
        mounted.fail(format!("{} lost the volume's server", mounted.admission()?.own_name()));
        Ok(())
    });
    let ending = job.clone();
    job.spawn("volume's unmount", async move {
        ending.until(Phase::Over).await;
        mount.done();
        Ok(())
    });
    Ok(())
}

/// Serves the volume to the mount of another node.
pub(crate) async fn serve(job: &Job, node: usize, mut stream: Stream) -> Result<()> {
    let server = accept_call::<OpenVolume, _>(&mut stream, job.local.volume.server()).await?;
    server.serve(node, stream).await;
    Ok(())
}

/// Reaches the store through the command that has the session `owner`.
pub(crate) async fn use_owners_store(job: &Job, owner: &Pipe, request: ServeStore, mut stream: Stream) -> Result<()> {
    let volume = &job.local.volume;
    while request.only_if_needed && !volume.waits_for_store() {
        tokio::time::sleep(STANDBY).await;
    }
    volume.carrier.replace(Some(owner.clone()));
    reply::<ServeStore>(&mut stream, Ok(())).await?;
    Ok(volume.relay.carry(stream).await?)
}

pub(crate) async fn take_last_snapshot(job: Rc<Job>) -> Result<VolumeStatus> {
    let server = job.local.volume.server()?;
    server.finish().await?;
    Ok(server.status().borrow().clone())
}
