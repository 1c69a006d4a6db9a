//! The job's volume on this node: its mount, and its server if that is here.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use secmpi_proto::control::{Bytes, PeerRequest};
use secmpi_proto::frame;
use secmpi_proto::status::{Phase, VolumeStatus};
use secmpi_session::{Pipe, Stream, begin};
use secmpi_store::{Store, Ticket};
use secmpi_volume::{Mount, Server};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::spawn_blocking;

use super::state::Job;

/// Between a server and the mount on its own node.
const LOCAL_BUFFER: usize = 2 << 20;
/// How often a command that stands by to serve the store is considered.
const STANDBY: Duration = Duration::from_millis(500);

/// Returns why the store is reached through the owner, if it is.
pub(crate) async fn mount(job: Rc<Job>, ticket: Option<Bytes>) -> Result<Option<String>> {
    let member = job.member()?;
    let device = job.volume.device.take().context("the job has no volume to mount")?;
    let obstacle = match ticket {
        Some(ticket) => open(&job, frame::read(&mut &ticket.0[..], ticket.0.len())?).await?,
        None => None,
    };
    match job.volume.server() {
        Ok(server) => {
            let (near, far) = tokio::io::duplex(LOCAL_BUFFER);
            job.spawn(server.serve(member.grant.node, far));
            attach(&job, device, near).await?
        }
        Err(_) => {
            let first = job.links.borrow().get(&0).cloned().context("there is no link to the first node")?;
            attach(&job, device, first.call::<()>(&PeerRequest::Volume).await?.1).await?
        }
    }
    Ok(obstacle)
}

/// Starts a server, unless this is not the first node and cannot reach the store.
async fn open(job: &Rc<Job>, ticket: Ticket) -> Result<Option<String>> {
    let member = job.member()?;
    let (plan, sought) = (member.plan.volume.context("the plan has no volume")?, ticket.clone());
    let reached = match member.user.is_another() && ticket.address.is_directory() {
        // As root, it would read and write wherever an owner told it to.
        true => Err(anyhow!("its agent is not the job's user")),
        false => spawn_blocking(move || sought.reach()).await?,
    };
    let (objects, obstacle) = match reached {
        Ok(objects) => (objects, None),
        Err(_) if !member.is_first() => return Ok(None),
        Err(why) => (job.volume.relay.objects(), Some(format!("{why:#}"))),
    };
    job.volume.is_relayed.set(obstacle.is_some());
    let store = spawn_blocking(move || Store::open(objects, &ticket)).await?.context("cannot open the volume")?;
    let server = job.volume.server.get_or_init(|| Server::new(store, plan.is_writable, member.plan.nodes.len()));

    let (watched, mut changes) = (job.clone(), server.status());
    job.spawn(async move {
        while changes.changed().await.is_ok() {
            watched.status.send_modify(|status| status.volume = changes.borrow().clone());
        }
    });
    let drained = server.clone();
    job.spawn(async move { drained.drain().await });
    job.spawn(keep_saving(job.clone(), server.clone(), Duration::from_secs(plan.interval.into())));
    Ok(obstacle)
}

/// A job that never starts leaves the volume as it was, whatever was staged in.
async fn keep_saving(job: Rc<Job>, server: Rc<Server>, interval: Duration) {
    let _ = job.status.subscribe().wait_for(|status| status.was_started).await;
    // The owner may be away, and then learns later how this went.
    let last = async {
        job.until(Phase::Over).await;
        server.finish().await
    };
    let _ = tokio::join!(server.take_snapshots(interval), last);
}

async fn attach(job: &Rc<Job>, device: [OwnedFd; 2], stream: impl AsyncRead + AsyncWrite + 'static) -> Result<()> {
    let user = &job.member()?.user;
    let (mount, carry) = Mount::start(device, (user.uid, user.gid), stream).await.context("cannot serve the volume")?;
    let (carried, name) = (job.clone(), job.member()?.own_name().to_owned());
    job.spawn(async move {
        carry.await;
        carried.end(Some(format!("{name} lost the volume's server")));
    });
    let ending = job.clone();
    job.spawn(async move {
        ending.until(Phase::Over).await;
        mount.done();
    });
    Ok(())
}

pub(super) async fn serve(job: &Job, node: usize, mut stream: Stream) -> Result<()> {
    let server = begin(&mut stream, job.volume.server()).await?;
    server.serve(node, stream).await;
    Ok(())
}

pub(crate) async fn ask_owner(job: &Job, mut stream: Stream, owner: &Pipe, only_if_needed: bool) -> Result<()> {
    while only_if_needed && !job.volume.waits_for_store() {
        tokio::time::sleep(STANDBY).await;
    }
    job.volume.carrier.replace(Some(owner.clone()));
    begin(&mut stream, anyhow::Ok(())).await?;
    Ok(job.volume.relay.carry(stream).await?)
}

/// It is made to the end even if the owner leaves.
pub(crate) async fn snapshot(job: Rc<Job>) -> Result<VolumeStatus> {
    let server = job.volume.server()?;
    server.finish().await?;
    Ok(server.status().borrow().clone())
}
