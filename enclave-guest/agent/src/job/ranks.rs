//! A rank's connections to its agent: it gets the roster, the node's key and its sockets, and reports on its links.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use secmpi_proto::frame::{receive, send};
use secmpi_proto::rank::{MAX_REPORT, Report, VERSION, hand_out_socket};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::sleep;

use super::state::Job;

/// If the fault came from a rank that failed first, mpirun gets this long to see it and take its exit status.
const FAULT_GRACE: Duration = Duration::from_millis(500);
/// How long mpirun gets to end by itself after a rank's fault.
const WIND_DOWN: Duration = Duration::from_secs(10);
/// One bad link makes many ranks report; the first and the last few say enough.
const MAX_FAULTS: usize = 16;

pub(super) async fn serve(job: Rc<Job>, mut stream: UnixStream) -> Result<()> {
    let mut silent = HashSet::new();
    job.connected_ranks.send_modify(|count| *count += 1);
    let result = converse(&job, &mut stream, &mut silent).await;
    job.connected_ranks.send_modify(|count| *count -= 1);
    silent.into_iter().for_each(|node| job.set_silent(node, false));
    result
}

async fn converse(job: &Rc<Job>, stream: &mut UnixStream, silent: &mut HashSet<usize>) -> Result<()> {
    if !matches!(receive(stream).await?, Report::Hello { version: VERSION, .. }) {
        let message = "a rank's libuct_sectcp.so is of another version than the agent: install secmpi again";
        record_fault(job, message.into());
        bail!("another version");
    }
    let (pid, grant) = (stream.peer_cred()?.pid().and_then(Pid::from_raw), &job.running()?.grant);
    job.ledger.borrow_mut().rank_has_sectcp();
    send(stream, &**grant).await?;
    stream.write_all(job.key.seed()).await?;
    let _counted = job.sectcp.hand_out_counter(stream).await?;
    loop {
        match receive(stream).await? {
            Report::Silence { node, is_silent } if node < grant.roster.nodes.len() => {
                if if is_silent { silent.insert(node) } else { silent.remove(&node) } {
                    job.set_silent(node, is_silent);
                }
            }
            Report::Fault { mut message } => {
                message.truncate(message.floor_char_boundary(MAX_REPORT));
                record_fault(job, message);
                // The rank waits for this. When it dies, mpirun ends the others.
                if let Some(rank) = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()) {
                    job.spawn(async move {
                        sleep(FAULT_GRACE).await;
                        pidfd_send_signal(rank, Signal::KILL)
                    });
                }
            }
            _ => bail!("a report out of turn"),
        }
    }
}

fn record_fault(job: &Rc<Job>, message: String) {
    job.status.send_modify(|status| {
        if status.faults.len() == MAX_FAULTS {
            status.faults.remove(MAX_FAULTS / 2);
        }
        status.faults.push(message);
        status.fault_count += 1;
    });
    if let Some(member) = job.member.get().filter(|member| member.plan.is_mpirun) {
        let (ending, failure) = (job.clone(), format!("mpirun did not end after the fault on {}", member.own_name()));
        job.spawn(async move {
            sleep(WIND_DOWN).await;
            ending.end(Some(failure));
        });
    }
}

/// sectcp's sockets are of the node's own network, which the sandbox cannot make.
pub(super) async fn hand_out_sockets(_: Rc<Job>, mut stream: UnixStream) -> Result<()> {
    loop {
        let family = stream.read_u8().await?;
        hand_out_socket(stream.as_fd(), family)?;
    }
}
