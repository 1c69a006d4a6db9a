//! MPI's launchers and their daemons: starting one on another node, and what the guard in each has to tell.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use secmpi_mesh::Addresses;
use secmpi_proto::control::{Output, PeerRequest};
use secmpi_proto::frame::{receive, send};
use secmpi_proto::status::Phase;
use secmpi_session::{Stream, begin, splice};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::life::SIGNAL_SPREAD;
use super::member::Started;
use super::state::Job;

/// How long a launcher may take to end after a `SIGTERM` for it alone.
const END_LIMIT: Duration = Duration::from_secs(15);
const MAX_EVENT: usize = 128;

async fn ask(job: &Job, node: usize, request: PeerRequest) -> Result<Stream> {
    let link = job.links.borrow().get(&node).cloned();
    Ok(link.context("mpirun can start daemons only from the job's first node")?.call::<()>(&request).await?.1)
}

/// Serves `secmpi-agent rsh`, which a launcher runs in place of ssh.
pub(super) async fn launch(job: Rc<Job>, mut rsh: UnixStream) -> Result<()> {
    let (host, line): (String, OsString) = receive(&mut rsh).await?;
    let started = async {
        let node = job.member()?.mpi.node_named(&host).with_context(|| format!("{host} is not a node of this job"))?;
        ask(&job, node, PeerRequest::Daemon(line)).await
    };
    let mut output = begin(&mut rsh, started.await).await?;
    Ok(tokio::io::copy(&mut output, &mut rsh).await.map(drop)?)
}

/// The other end of [`launch`].
pub(super) async fn run(job: &Job, line: OsString, mut stream: Stream) -> Result<()> {
    let start = async {
        let member = job.running()?;
        // The line is written for the user's login shell, in one of two syntaxes.
        if member.user.shell.as_encoded_bytes().ends_with(b"csh") {
            return member.start(&member.user.shell, vec!["-c".into(), line]).await;
        }
        // The launcher would take the death of this shell, by a signal to every process, for its daemon's.
        let line = OsString::from_iter(["trap : TERM USR1 USR2; ".into(), line]);
        member.start("/bin/sh", vec!["-c".into(), line]).await
    };
    let Started { process, input, mut outputs } = begin(&mut stream, start.await).await?;
    drop(input);
    // The daemon must be able to write even when nobody listens any more.
    while let Some(piece) = outputs.next().await {
        let _ = send(&mut stream, &piece).await;
    }
    Ok(send(&mut stream, &Output::Exit(process.wait().await)).await?)
}

/// Without a private network: serves a daemon's connection to another, which the guard heads with an address and a port.
pub(super) async fn carry(job: Rc<Job>, mut daemon: UnixStream) -> Result<()> {
    let (address, port) = (Ipv4Addr::from_bits(daemon.read_u32().await?), daemon.read_u16().await?);
    let addresses = Addresses { nodes: job.member()?.plan.nodes.len(), ..Addresses::default() };
    let node = addresses.node_at(address).context("no node has this address")?;
    splice(daemon, ask(&job, node, PeerRequest::DaemonPort(port)).await?).await;
    Ok(())
}

/// The other end of [`carry`].
pub(super) async fn connect(job: &Job, port: u16, mut stream: Stream) -> Result<()> {
    let daemon = async { job.member()?.sandbox.connect(&format!("port-{port}")).await };
    let daemon = begin(&mut stream, daemon.await).await?;
    splice(daemon, stream).await;
    Ok(())
}

/// Takes one line from the guard, and answers whether the job is in its grace period. The guard waits for that, so the
/// ledger is never behind what a launcher knows.
pub(super) async fn take_event(job: Rc<Job>, mut stream: UnixStream) -> Result<()> {
    let mut line = String::new();
    BufReader::with_capacity(MAX_EVENT, (&mut stream).take(MAX_EVENT as u64)).read_line(&mut line).await?;
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["daemon", daemon] => {
            job.ledger.borrow_mut().daemon_began(daemon.parse()?);
            let outside = stream.peer_cred()?.pid().and_then(Pid::from_raw).context("the daemon has no ID")?;
            let handle = pidfd_open(outside, PidfdFlags::empty())?;
            // SAFETY: the descriptor is owned, and never closed or replaced while it is registered.
            let handle = unsafe { AsyncFd::register_with_interest(handle, Interest::READABLE) }?;
            let (job_of_daemon, daemon) = (job.clone(), daemon.parse()?);
            job.spawn(async move { handle.readable().await.map(|_| note_death(&job_of_daemon, daemon)) });
        }
        ["rank", daemon, rank] => job.ledger.borrow_mut().rank_began(daemon.parse()?, rank.parse()?),
        ["ended", daemon, child, status] => {
            job.ledger.borrow_mut().child_ended(daemon.parse()?, child.parse()?, status.parse()?);
        }
        ["exit", daemon] => job.ledger.borrow_mut().daemon_exits(daemon.parse()?),
        ["strayed"] => job.status.send_modify(|status| status.uses_private_directory = true),
        ["blocked", wanted] => job.note_blocked(wanted.into()),
        ["terminated"] => {
            job.terminated.set(Some(Instant::now()));
            if timeout(SIGNAL_SPREAD, job.until(Phase::Stopping)).await.is_err() {
                let outside = stream.peer_cred()?.pid().and_then(Pid::from_raw).context("the launcher has no ID")?;
                job.spawn(see_to_its_end(job.clone(), pidfd_open(outside, PidfdFlags::empty())?));
            }
        }
        ["killing"] => {}
        _ => bail!("an unknown event"),
    }
    Ok(stream.write_u8((job.phase() == Phase::Stopping).into()).await?)
}

/// A launcher that was told to end can hang instead, and would keep the job with it.
async fn see_to_its_end(job: Rc<Job>, launcher: OwnedFd) {
    if timeout(END_LIMIT, job.until(Phase::Stopping)).await.is_err() {
        let _ = pidfd_send_signal(launcher, Signal::KILL);
    }
}

/// mpirun's own death shows in its exit status. In a shell the next mpirun may well succeed.
fn note_death(job: &Job, daemon: i32) {
    let Ok(member) = job.member() else { return };
    let is_loss = job.ledger.borrow_mut().daemon_is_gone(daemon, !member.is_first());
    if is_loss && member.plan.is_mpirun && !member.is_first() {
        job.end(Some(format!("mpirun's daemon on {} was killed", member.own_name())));
    }
}
