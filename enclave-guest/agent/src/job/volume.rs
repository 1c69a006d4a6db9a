//! The job's volume on this node. A process of its own mounts and serves it, and the agent joins that to the others.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use secmpi_node::Observation;
use secmpi_proto::control::{ServeStore, StoreAccess};
use secmpi_proto::frame::{receive, send};
use secmpi_proto::peer::OpenVolume;
use secmpi_proto::status::{Phase, VolumeStatus};
use secmpi_proto::stdio::Bytes;
use secmpi_proto::volume::{Answer, Request, ServerStatus, StartServer};
use secmpi_session::{Pipe, Stream, accept_call, reply};
use tokio::io::{AsyncReadExt, BufReader, copy, copy_buf};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::state::Job;
use super::volume_process::socket_pair;

/// The most bytes that are passed on at once between the volume's process and another machine.
const PIECE: usize = 256 << 10;
/// How often a command that stands by to serve the store is considered.
const STANDBY: Duration = Duration::from_millis(500);
/// A process that dies closes its sockets a moment before its end can be seen.
const DYING: Duration = Duration::from_secs(1);

pub(crate) async fn mount(job: &Rc<Job>, ticket: Option<Bytes>) -> Result<StoreAccess> {
    let device = job.local.volume.device.take().context("the job has no volume to mount")?;
    job.spawn("volume's process", fail_when_process_ends(job.clone()));
    let access = match ticket {
        Some(ticket) => start_server(job, ticket).await?,
        None => None,
    };
    let mut descriptors = Vec::from(device);
    if access.is_none() {
        descriptors.push(connect_to_first_node(job).await?);
    }

    let user = &job.local.member()?.user;
    let request = Request::Mount { node: job.admission()?.node, uid: user.uid, gid: user.gid };
    let mut mount = job.local.volume.process()?.open(&request, descriptors).await?;
    let answer: Answer<()> = receive(&mut mount).await.context("the volume's process has ended")?;
    answer.map_err(anyhow::Error::msg)?;
    job.spawn("volume's mount", watch_mount(job.clone(), mount));
    tracing::info!("mounted the volume");
    Ok(access.unwrap_or(StoreAccess::Direct))
}

fn describe_death(job: &Job, ending: &str) -> Result<String> {
    Ok(format!("the volume's process on {} has died ({ending})", job.admission()?.own_name()))
}

async fn fail_when_process_ends(job: Rc<Job>) -> Result<()> {
    let ending = job.local.volume.process()?.ending().await;
    job.fail(describe_death(&job, ending)?);
    Ok(())
}

/// A node other than the first that cannot reach the store starts no server, and uses the first node's.
async fn start_server(job: &Rc<Job>, ticket: Bytes) -> Result<Option<StoreAccess>> {
    let member = job.local.member()?;
    let volume = &job.local.volume;
    let request = Request::StartServer(StartServer {
        ticket,
        plan: member.plan.volume.context("the plan has no volume")?,
        nodes: member.plan.nodes.len(),
        is_first: member.is_first(),
        may_open_directories: !member.user.is_another(),
    });
    let answer = volume.process()?.call(&request).await.context("the volume's process has ended")?;
    let access: Option<StoreAccess> = answer.map_err(anyhow::Error::msg)?;
    if access.is_some() {
        volume.has_server.set(true);
        job.spawn("volume's status", report_status(job.clone()));
        job.spawn("volume's snapshots", keep_saving(job.clone()));
    }
    Ok(access)
}

/// Returns a socket for the volume's process, which leads to the first node's server.
async fn connect_to_first_node(job: &Job) -> Result<OwnedFd> {
    let first = job.link(0).context("there is no link to the first node")?;
    let stream = first.open(OpenVolume).await?;
    let (near, far) = socket_pair()?;
    job.spawn("volume's stream", join(near, stream));
    Ok(far)
}

/// Carries bytes both ways, until either way ends.
async fn join(process: UnixStream, stream: Stream) -> Result<()> {
    let (from_process, mut to_process) = process.into_split();
    let (from_stream, mut to_stream) = tokio::io::split(stream);
    let mut from_process = BufReader::with_capacity(PIECE, from_process);
    let mut from_stream = BufReader::with_capacity(PIECE, from_stream);
    tokio::select! {
        copied = copy_buf(&mut from_process, &mut to_stream) => copied?,
        copied = copy_buf(&mut from_stream, &mut to_process) => copied?,
    };
    Ok(())
}

async fn report_status(job: Rc<Job>) -> Result<()> {
    let volume = &job.local.volume;
    let mut changes = volume.server()?.open(&Request::Watch, Vec::new()).await?;
    loop {
        let status: ServerStatus = receive(&mut changes).await?;
        volume.needs_owner.set(status.needs_owner);
        volume.status.replace(status.volume.clone());
        job.observe(Observation::Volume(status.volume));
    }
}

/// A job that never starts leaves the volume as it was, whatever was staged in.
async fn keep_saving(job: Rc<Job>) -> Result<()> {
    job.until_started().await;
    job.local.volume.server()?.open(&Request::TakeSnapshots, Vec::new()).await?;
    job.until(Phase::Over).await;
    if take_last_snapshot(job).await.is_err() {
        // The owner asks for it again, and is then told why it fails.
        tracing::warn!("the volume's last snapshot has failed");
    }
    Ok(())
}

/// Tells the mount when the job is over, and fails the job if the mount loses its server.
async fn watch_mount(job: Rc<Job>, mount: UnixStream) -> Result<()> {
    let (mut from_mount, mut to_mount) = mount.into_split();
    let announce_the_end = async {
        job.until(Phase::Over).await;
        send(&mut to_mount, &()).await
    };
    let await_loss = async {
        // The mount sends nothing more, so this returns only when its socket closes.
        let _closed = from_mount.read_u8().await;
        let has_died = timeout(DYING, job.local.volume.process()?.ending()).await.is_ok();
        if !has_died {
            job.fail(format!("{} lost the volume's server", job.admission()?.own_name()));
        }
        anyhow::Ok(())
    };
    let (announced, awaited) = tokio::join!(announce_the_end, await_loss);
    awaited?;
    Ok(announced?)
}

/// Serves the volume to the mount of another node.
pub(crate) async fn serve(job: &Job, node: usize, mut stream: Stream) -> Result<()> {
    let open = async { Ok(job.local.volume.server()?.open(&Request::Serve { node }, Vec::new()).await?) };
    let server = accept_call::<OpenVolume, _>(&mut stream, open.await).await?;
    join(server, stream).await
}

/// Reaches the store through the command that has the session `owner`.
pub(crate) async fn use_owners_store(job: &Job, owner: &Pipe, request: ServeStore, mut stream: Stream) -> Result<()> {
    let volume = &job.local.volume;
    while request.only_if_needed && !volume.waits_for_store() {
        tokio::time::sleep(STANDBY).await;
    }
    volume.carrier.replace(Some(owner.clone()));
    reply::<ServeStore>(&mut stream, Ok(())).await?;
    let process = volume.process()?;
    match process.open(&Request::UseOwnersStore, Vec::new()).await {
        Ok(relay) => join(relay, stream).await,
        // The job has failed for the death of the process, and the owner need not hear of it here too.
        Err(_) => Ok(copy(&mut stream, &mut tokio::io::sink()).await.map(drop)?),
    }
}

/// An error means that another attempt may succeed. Without the volume's process none can, so that is a fault.
pub(crate) async fn take_last_snapshot(job: Rc<Job>) -> Result<VolumeStatus> {
    let volume = &job.local.volume;
    let process = volume.server()?;
    let unanswered = match process.call::<VolumeStatus>(&Request::Finish).await {
        Ok(answer) => {
            let status = answer.map_err(anyhow::Error::msg)?;
            volume.status.replace(status.clone());
            volume.is_finished.set(true);
            return Ok(status);
        }
        Err(error) => error,
    };
    let Ok(ending) = timeout(DYING, process.ending()).await else {
        return Err(unanswered).context("cannot reach the volume's process");
    };
    let mut status = volume.status.borrow().clone();
    if !volume.is_finished.get() {
        let death = describe_death(&job, ending)?;
        status.fault = Some(format!("{death}, so the volume stays at the job's last snapshot or commit"));
    }
    Ok(status)
}
