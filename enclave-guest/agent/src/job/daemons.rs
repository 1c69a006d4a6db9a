//! Starting MPI's daemons on other nodes, and connecting them in a job that has no private network.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::rc::Rc;

use anyhow::{Context, Result};
use secmpi_mesh::Addresses;
use secmpi_proto::frame::{receive, send};
use secmpi_proto::peer::{ConnectToDaemon, StartDaemon};
use secmpi_proto::stdio::Output;
use secmpi_session::{Stream, accept_call, splice};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use super::member::Started;
use super::peers::connection_to;
use super::state::{Job, live_member};

/// Serves `secmpi-agent rsh`, which a launcher or one of its daemons runs in place of ssh.
pub(super) async fn launch(job: Rc<Job>, mut rsh: UnixStream) -> Result<()> {
    let (host, line): (String, OsString) = receive(&mut rsh).await?;
    let start = async {
        let node = job.local.member()?.mpi.node_named(&host);
        let node = node.with_context(|| format!("{host} is not a node of this job"))?;
        anyhow::Ok(connection_to(&job, node)?.open(StartDaemon(line)).await?)
    };
    let mut output = accept_call::<StartDaemon, _>(&mut rsh, start.await).await?;
    tokio::io::copy(&mut output, &mut rsh).await?;
    Ok(())
}

/// The other end of [`launch`].
pub(crate) async fn run(job: &Job, line: OsString, mut stream: Stream) -> Result<()> {
    let started = start_shell(job, line).await;
    let Started { process, input, mut outputs } = accept_call::<StartDaemon, _>(&mut stream, started).await?;
    drop(input);
    while let Some(piece) = outputs.next().await {
        // The daemon must be able to write even when nobody listens any more. The last `send` reports that.
        let _ = send(&mut stream, &piece).await;
    }
    let code = process.wait().await;
    tracing::info!(code, "a daemon's shell has exited");
    Ok(send(&mut stream, &Output::Exit(code)).await?)
}

async fn start_shell(job: &Job, line: OsString) -> Result<Started> {
    let member = live_member(job)?;
    // The line is written for the user's login shell, in one of two syntaxes.
    if member.user.shell.as_encoded_bytes().ends_with(b"csh") {
        return member.start(&member.user.shell, vec!["-c".into(), line]).await;
    }
    // The launcher would take the death of this shell, by a signal to every process, for its daemon's.
    let line = OsString::from_iter(["trap : TERM USR1 USR2; ".into(), line]);
    member.start("/bin/sh", vec!["-c".into(), line]).await
}

/// Serves a daemon's connection to another daemon. The guard begins it with an address and a port.
pub(super) async fn forward(job: Rc<Job>, mut daemon: UnixStream) -> Result<()> {
    let address = Ipv4Addr::from_bits(daemon.read_u32().await?);
    let port = daemon.read_u16().await?;
    let addresses = Addresses { nodes: job.admission()?.plan.nodes.len(), ..Addresses::default() };
    let node = addresses.node_at(address).context("no node has this address")?;
    let remote = connection_to(&job, node)?.open(ConnectToDaemon(port)).await?;
    splice(daemon, remote).await;
    Ok(())
}

/// The other end of [`forward`].
pub(crate) async fn connect(job: &Job, port: u16, mut stream: Stream) -> Result<()> {
    let connect = async { job.local.member()?.sandbox.connect(&format!("port-{port}")).await };
    let daemon = accept_call::<ConnectToDaemon, _>(&mut stream, connect.await).await?;
    splice(daemon, stream).await;
    Ok(())
}
