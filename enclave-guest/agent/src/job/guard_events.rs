//! What the guard in each of MPI's launchers and daemons has to tell.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use secmpi_node::{Event, Observation, Place, RankEvent, SIGNAL_SPREAD};
use secmpi_proto::status::{Phase, SocketUser};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::state::Job;
use super::sync;

/// How long a launcher may take to end after `SIGHUP`, or a `SIGTERM` for it alone.
const END_LIMIT: Duration = Duration::from_secs(15);
const MAX_LINE: usize = 128;

/// Takes one line from the guard, and answers whether the job is in its grace period. The guard waits for that, so the
/// ledger is never behind what a launcher knows.
pub(super) async fn take(job: Rc<Job>, mut stream: UnixStream) -> Result<()> {
    let mut line = String::new();
    BufReader::with_capacity(MAX_LINE, (&mut stream).take(MAX_LINE as u64)).read_line(&mut line).await?;
    let record = |event: RankEvent| {
        tracing::debug!(?event, "a launcher reports");
        job.handle(Event::Rank(event));
    };
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["daemon", daemon] => {
            let daemon = daemon.parse()?;
            record(RankEvent::DaemonStarted(daemon));
            job.spawn("daemon's end", report_death(job.clone(), daemon, sender_of(&stream)?));
        }
        ["rank", daemon, rank, ref place @ ..] => {
            let place = match place {
                [rank, size] => Some(Place { rank: rank.parse()?, size: size.parse()? }),
                _ => None,
            };
            record(RankEvent::RankStarted { daemon: daemon.parse()?, rank: rank.parse()?, place });
            // A shell may well answer `SIGTERM` with a new mpirun that saves its work.
            if !job.admission()?.plan.is_mpirun {
                return Ok(stream.write_u8(false.into()).await?);
            }
        }
        ["ended", daemon, child, status] => {
            let status = status.parse()?;
            let exit = libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status) as u8);
            record(RankEvent::ChildEnded { daemon: daemon.parse()?, child: child.parse()?, exit });
        }
        ["exit", daemon] => record(RankEvent::DaemonExits(daemon.parse()?)),
        ["sync"] => sync::run(&job).await,
        ["socket", "program"] => job.observe(Observation::Socket(SocketUser::Program)),
        ["socket", "mpi"] => job.observe(Observation::Socket(SocketUser::Mpi)),
        ["socket", "libfabric"] => job.observe(Observation::Socket(SocketUser::Libfabric)),
        ["strayed"] => job.observe(Observation::UsesPrivateDirectory),
        ["blocked", wanted] => job.observe(Observation::Blocked(wanted.into())),
        ["terminated"] => {
            job.handle(Event::LauncherTerminated);
            let is_for_the_whole_job = timeout(SIGNAL_SPREAD, job.until(Phase::Stopping)).await.is_ok();
            if !is_for_the_whole_job {
                job.spawn("launcher's end", kill_if_it_hangs(job.clone(), sender_of(&stream)?));
            }
        }
        ["hangup"] => job.spawn("launcher's end", kill_if_it_hangs(job.clone(), sender_of(&stream)?)),
        // The launcher only wants the answer.
        ["stopping?"] => {}
        _ => bail!("the guard sent an unknown event"),
    }
    let is_in_grace = job.phase() == Phase::Stopping;
    Ok(stream.write_u8(is_in_grace.into()).await?)
}

/// A pidfd of the process at the other end of a connection.
fn sender_of(stream: &UnixStream) -> Result<OwnedFd> {
    let pid = stream.peer_cred()?.pid().and_then(Pid::from_raw).context("the launcher has no process ID")?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}

async fn report_death(job: Rc<Job>, daemon: secmpi_node::Pid, pidfd: OwnedFd) -> Result<()> {
    // SAFETY: the descriptor is owned, and never closed or replaced while it is registered.
    let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?;
    let _has_ended = pidfd.readable().await?;
    job.handle(Event::Rank(RankEvent::DaemonGone(daemon)));
    Ok(())
}

/// A launcher that was told to end can hang instead, and would keep the job with it.
async fn kill_if_it_hangs(job: Rc<Job>, launcher: OwnedFd) -> Result<()> {
    let has_job_ended = timeout(END_LIMIT, job.until(Phase::Stopping)).await.is_ok();
    // This fails if the launcher has ended by itself.
    if !has_job_ended && pidfd_send_signal(launcher, Signal::KILL).is_ok() {
        tracing::warn!("killed a launcher that hung after it was told to end");
    }
    Ok(())
}
