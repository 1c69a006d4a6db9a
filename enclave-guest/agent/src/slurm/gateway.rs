//! The gateway: it answers an owner's requests on the streams of one login, for as long as that lasts.

use std::process::Stdio;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use secmpi_node_runtime::spawn_logged;
use secmpi_proto::frame::receive;
use secmpi_proto::gateway::{
    Connect, Describe, GatewayRequest, Inspect, LoginNode, OpenStore, PutVmFile, RelayByStep, RelayTarget, Remove,
    Submit,
};
use secmpi_proto::slurm::step_within;
use secmpi_session::{Connection, Sessions, Stream, accept_call, reply, splice};
use secmpi_wire::SigningKey;
use tokio::net::TcpStream;
use tokio::process::Command;

use super::tasks::Tasks;
use super::vm_files;
use crate::login;

/// The login has authenticated both ends. The session is here for its streams and its heartbeat, so any key will do.
pub(crate) async fn serve() -> Result<()> {
    let streams = login::take_streams(None)?;
    let carrier = secmpi_session::accept(streams, Arc::new(SigningKey::generate()?), |_| true).await?;
    let (_, pipe) = Sessions::default().admit(carrier).await?.context("the owner began no session")?;
    let (_connection, mut incoming) = Connection::server(pipe);
    let tasks = Rc::new(Tasks::default());
    while let Some(stream) = incoming.recv().await {
        spawn_logged("gateway's request", answer(tasks.clone(), stream));
    }
    tasks.until_idle().await;
    Ok(())
}

async fn answer(tasks: Rc<Tasks>, mut stream: Stream) -> Result<()> {
    match receive(&mut stream).await? {
        GatewayRequest::Describe(Describe) => {
            let home = std::env::home_dir().context("the user has no home directory");
            reply::<Describe>(&mut stream, home.map(|home| LoginNode { home })).await?;
        }
        GatewayRequest::Submit(request) => reply::<Submit>(&mut stream, tasks.submit(request).await).await?,
        GatewayRequest::Inspect(request) => reply::<Inspect>(&mut stream, tasks.inspect(request).await).await?,
        GatewayRequest::Remove(request) => reply::<Remove>(&mut stream, tasks.remove(request).await).await?,
        GatewayRequest::Connect(Connect(address)) => {
            let connected = TcpStream::connect(address).await.map_err(Into::into);
            let socket = accept_call::<Connect, _>(&mut stream, connected).await?;
            socket.set_nodelay(true)?;
            splice(stream, socket).await;
        }
        GatewayRequest::RelayByStep(request) => relay_by_step(request, stream).await?,
        GatewayRequest::OpenStore(request) => {
            accept_call::<OpenStore, _>(&mut stream, prepare_store(&request).await).await?;
            secmpi_store::ssh::serve_directory(stream, &request.path).await?;
        }
        GatewayRequest::PutVmFile(request) => {
            reply::<PutVmFile>(&mut stream, Ok(())).await?;
            let stored = vm_files::put(&request, &mut stream).await;
            reply::<PutVmFile>(&mut stream, stored).await?;
        }
    }
    Ok(())
}

async fn relay_by_step(request: RelayByStep, mut stream: Stream) -> Result<()> {
    let mut srun = Command::from(step_within(&request.slurm_job, &request.host));
    srun.arg(std::env::current_exe()?);
    match request.target {
        RelayTarget::Process(key) => srun.arg("relay").arg(key.to_string()),
        RelayTarget::Vm(agent) => srun.arg("relay-to-vm").arg(agent.to_string()),
    };
    srun.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut step = accept_call::<RelayByStep, _>(&mut stream, srun.spawn().context("cannot run srun")).await?;
    let output = step.stdout.take().expect("it was asked for");
    let input = step.stdin.take().expect("it was asked for");
    // The relay ends when its input does, and srun with it.
    splice(stream, tokio::io::join(output, input)).await;
    step.wait().await?;
    Ok(())
}

async fn prepare_store(request: &OpenStore) -> Result<()> {
    if !request.is_new {
        return Ok(());
    }
    let path = secmpi_store::ssh::expand_home(&request.path)?;
    tokio::fs::create_dir_all(&path).await.context("cannot make the directory")?;
    let is_empty = std::fs::read_dir(path)?.flatten().all(|entry| entry.file_name() == "lost+found");
    ensure!(is_empty, "the directory is not empty: name a new one, and add files with `secmpi volume put`");
    Ok(())
}
