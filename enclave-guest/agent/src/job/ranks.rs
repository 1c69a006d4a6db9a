//! A rank's connections to its agent: it gets the roster, the node's key and its sockets, and reports on its links.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use secmpi_node::{Event, RankEvent};
use secmpi_proto::frame::{receive, send};
use secmpi_proto::rank::{MAX_REPORT, Report, VERSION, hand_out_socket};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::sleep;

use super::state::{Job, live_member};

/// If the fault came from a rank that failed first, mpirun gets this long to see it and take its exit status.
const FAULT_GRACE: Duration = Duration::from_millis(500);

pub(super) async fn serve(job: Rc<Job>, mut stream: UnixStream) -> Result<()> {
    let mut silent_nodes = HashSet::new();
    job.local.connected_ranks.send_modify(|count| *count += 1);
    let result = converse(&job, &mut stream, &mut silent_nodes).await;
    job.local.connected_ranks.send_modify(|count| *count -= 1);
    for node in silent_nodes {
        job.handle(Event::PeerSilence { node, is_silent: false });
    }
    result
}

async fn converse(job: &Job, stream: &mut UnixStream, silent_nodes: &mut HashSet<usize>) -> Result<()> {
    if !matches!(receive(stream).await?, Report::Hello { version: VERSION, .. }) {
        let message = "a rank's libuct_sectcp.so is of another version than the agent: install secmpi again";
        job.handle(Event::RankFault(message.into()));
        bail!(message);
    }
    let pid = stream.peer_cred()?.pid().and_then(Pid::from_raw);
    let grant = &live_member(job)?.grant;
    job.handle(Event::Rank(RankEvent::RankLoadedSectcp));
    send(stream, &**grant).await?;
    stream.write_all(job.key.seed()).await?;
    let _counted = job.local.sectcp.hand_out_counter(stream).await?;

    loop {
        let report = match receive(stream).await {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            report => report?,
        };
        match report {
            Report::Silence { node, is_silent } if node < grant.roster.nodes.len() => {
                let is_news = if is_silent { silent_nodes.insert(node) } else { silent_nodes.remove(&node) };
                if is_news {
                    job.handle(Event::PeerSilence { node, is_silent });
                }
            }
            Report::Fault { mut message } => {
                tracing::warn!("a rank reports that a link has failed");
                message.truncate(message.floor_char_boundary(MAX_REPORT));
                job.handle(Event::RankFault(message));
                if let Some(rank) = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()) {
                    job.spawn("faulty rank", kill_soon(rank));
                }
            }
            _ => bail!("a rank sent a report out of turn"),
        }
    }
}

/// A rank that has reported a fault waits for this. When it dies, mpirun ends the others.
async fn kill_soon(rank: OwnedFd) -> Result<()> {
    sleep(FAULT_GRACE).await;
    Ok(pidfd_send_signal(rank, Signal::KILL)?)
}

/// sectcp's sockets are of the node's own network, which the sandbox cannot make.
pub(super) async fn hand_out_sockets(_: Rc<Job>, mut stream: UnixStream) -> Result<()> {
    let mut family = [0];
    while stream.read(&mut family).await? > 0 {
        hand_out_socket(stream.as_fd(), family[0])?;
    }
    Ok(())
}
