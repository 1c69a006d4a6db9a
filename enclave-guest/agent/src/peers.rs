//! The links between the first node and the others, which carry the start and the talk of Open MPI's daemons.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use secmpi_channel::{Connection, Incoming, Secured, Stream, receive};
use secmpi_proto::control::PeerRequest;
use secmpi_proto::routes;
use secmpi_wire::{PublicKey, SigningKey};
use tokio::io::{AsyncReadExt, copy_bidirectional};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::{Instant, sleep, timeout_at};

use crate::job::Job;
use crate::owner::{begin, reply};
use crate::process::Running;

/// How long a node tries to reach the first.
const LINK_LIMIT: Duration = Duration::from_secs(25);
/// The head start of each address over the next, and the pause before one is tried again.
const STAGGER: Duration = Duration::from_millis(250);

/// Tries all of the first node's addresses. Only its key ends the search, so an address that leads elsewhere is harmless.
pub(crate) async fn link_to_first(job: &Rc<Job>, port: u16) -> Result<()> {
    let grant = &job.member()?.grant;
    let first = &grant.roster.nodes[0];
    let deadline = Instant::now() + LINK_LIMIT;
    let mut attempts = JoinSet::new();
    let call = |attempts: &mut JoinSet<_>, address: SocketAddr, delay: Duration| {
        let dialling = dial(address, job.key.clone(), first.key, deadline);
        attempts.spawn_local(async move {
            sleep(delay).await;
            (address, dialling.await)
        });
    };
    for (place, ip) in routes::candidates(&grant.addresses[grant.node], &grant.addresses[0]).into_iter().enumerate() {
        call(&mut attempts, (ip, port).into(), STAGGER * place as u32);
    }
    let mut failures = Vec::new();
    while let Some(attempt) = attempts.join_next().await {
        match attempt? {
            (address, Ok(Secured { connection, incoming, .. })) => {
                match connection.call::<()>(&PeerRequest::Greet).await {
                    Ok(_) => {
                        job.links.borrow_mut().insert(0, connection.clone());
                        spawn_local(keep_link(job.clone(), 0, connection, incoming));
                        close_all(attempts).await;
                        return Ok(());
                    }
                    // This end's handshake finishes first, so in a crowd the other may still have dropped it.
                    Err(_) if Instant::now() + STAGGER < deadline => call(&mut attempts, address, STAGGER),
                    Err(error) => failures.push(format!("{address}: {error}")),
                }
            }
            (_, Err(failure)) => failures.push(failure),
        }
    }
    Err(anyhow!("cannot reach {} ({}): open TCP port {port} between the nodes", first.name, failures.join("; ")))
}

/// A connection that was only dropped would live on, and keep the job's key in the first node's memory.
async fn close_all(mut attempts: JoinSet<(SocketAddr, Result<Secured, String>)>) {
    attempts.abort_all();
    while let Some(attempt) = attempts.join_next().await {
        if let Ok((_, Ok(other))) = attempt {
            other.connection.close("another address was chosen");
        }
    }
}

async fn dial(
    address: SocketAddr,
    key: Arc<SigningKey>,
    first: PublicKey,
    deadline: Instant,
) -> Result<Secured, String> {
    let mut failure = "no answer".to_owned();
    let attempts = async {
        loop {
            let attempt = async {
                let stream = TcpStream::connect(address).await?;
                stream.set_nodelay(true)?;
                secmpi_channel::connect(stream, key.clone(), move |peer| *peer == first).await
            };
            match attempt.await {
                Ok(secured) => return secured,
                Err(error) => failure = error.to_string(),
            }
            sleep(STAGGER).await;
        }
    };
    timeout_at(deadline, attempts).await.map_err(|_| format!("{address}: {failure}"))
}

/// Serves a node that connected to this one. The connection counts only once that node has chosen it.
pub(crate) async fn serve(job: Rc<Job>, secured: Secured) {
    let Secured { connection, mut incoming, peer, .. } = secured;
    let Some(node) = job.member().ok().and_then(|member| member.grant.roster.position(&peer)) else { return };
    let Some(mut stream) = incoming.recv().await else { return };
    if let Ok(PeerRequest::Greet) = receive(&mut stream).await {
        job.links.borrow_mut().insert(node, connection.clone());
        let _ = reply(&mut stream, Ok(())).await;
        keep_link(job, node, connection, incoming).await;
    }
}

async fn keep_link(job: Rc<Job>, node: usize, connection: Connection, mut incoming: Incoming) {
    while let Some(stream) = incoming.recv().await {
        spawn_local(answer(job.clone(), stream));
    }
    let Ok(member) = job.member() else { return };
    let name = |node: usize| &member.grant.roster.nodes[node].name;
    job.fail(format!("{} lost its link to {}: {}", name(member.grant.node), name(node), connection.closed().await))
        .await;
}

async fn answer(job: Rc<Job>, mut stream: Stream) -> Result<()> {
    match receive(&mut stream).await? {
        PeerRequest::Greet => reply(&mut stream, Ok(())).await,
        PeerRequest::Daemon(line) => begin(&mut stream, start_daemon(&job, line)).await?.relay(stream).await.map(drop),
        PeerRequest::Tunnel(port) => {
            let mut daemon = begin(&mut stream, connect_to_daemon(&job, port).await).await?;
            Ok(copy_bidirectional(&mut stream, &mut daemon).await.map(drop)?)
        }
    }
}

fn start_daemon(job: &Job, line: OsString) -> Result<Running> {
    // mpirun writes the line for the user's login shell, and knows two syntaxes.
    let shell =
        if job.user.shell.as_encoded_bytes().ends_with(b"csh") { job.user.shell.clone() } else { "/bin/sh".into() };
    let mut running = Running::piped(job.running()?.launcher.command(shell).arg("-c").arg(line))?;
    running.stdin = None;
    Ok(running)
}

async fn connect_to_daemon(job: &Job, port: u16) -> Result<UnixStream> {
    let stream = UnixStream::connect(job.directory.path().join(format!("ports/{port}"))).await?;
    ensure!(job.user.is_peer(&stream), "the socket is not the job's");
    Ok(stream)
}

async fn ask(job: &Job, node: usize, request: PeerRequest) -> Result<Stream> {
    let link =
        job.links.borrow().get(&node).cloned().context("mpirun can start daemons only from the job's first node")?;
    Ok(link.call::<()>(&request).await?.1)
}

/// Serves `secmpi-agent rsh`, which mpirun runs in place of ssh.
pub(crate) async fn launch_daemon(job: Rc<Job>, mut rsh: UnixStream) -> Result<()> {
    let (host, line): (String, OsString) = receive(&mut rsh).await?;
    let started = async {
        let node =
            job.member()?.open_mpi.node_named(&host).with_context(|| format!("{host} is not a node of this job"))?;
        ask(&job, node, PeerRequest::Daemon(line)).await
    };
    let mut output = begin(&mut rsh, started.await).await?;
    Ok(tokio::io::copy(&mut output, &mut rsh).await.map(drop)?)
}

/// Serves a daemon's connection to another, which the guard heads with an address and a port.
pub(crate) async fn carry_channel(job: Rc<Job>, mut daemon: UnixStream) -> Result<()> {
    let (address, port) = (Ipv4Addr::from_bits(daemon.read_u32().await?), daemon.read_u16().await?);
    let node = job.member()?.open_mpi.node_at(address).context("no node has this address")?;
    let mut stream = ask(&job, node, PeerRequest::Tunnel(port)).await?;
    Ok(copy_bidirectional(&mut daemon, &mut stream).await.map(drop)?)
}
