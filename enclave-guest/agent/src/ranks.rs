//! A rank's connection to its agent: it gets the roster and the node's key, and reports faults and bytes.

use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use secmpi_channel::{receive, send};
use secmpi_proto::rank::{MAX_REPORT, Report, VERSION, hand_out_socket};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::job::Job;

/// If the fault came from a rank that failed first, mpirun gets this long to see it and take its exit status.
const FAULT_GRACE: Duration = Duration::from_millis(500);
/// One bad link makes many ranks report; the first and the last few say enough.
const MAX_FAULTS: usize = 16;

pub(crate) async fn serve(job: Rc<Job>, mut stream: UnixStream) -> Result<()> {
    job.connected_ranks.send_modify(|count| *count += 1);
    let result = converse(&job, &mut stream).await;
    job.connected_ranks.send_modify(|count| *count -= 1);
    result
}

pub(crate) async fn hand_out_sockets(_: Rc<Job>, mut stream: UnixStream) -> Result<()> {
    loop {
        let family = stream.read_u8().await?;
        hand_out_socket(stream.as_fd(), family)?;
    }
}

async fn converse(job: &Job, stream: &mut UnixStream) -> Result<()> {
    if !matches!(receive(stream).await?, Report::Hello { version: VERSION, .. }) {
        record_fault(
            job,
            "a rank's libuct_sectcp.so is of another version than the agent: install secmpi again".into(),
        );
        bail!("another version");
    }
    let pid = stream.peer_cred()?.pid().and_then(Pid::from_raw);
    send(stream, &*job.running()?.grant).await?;
    stream.write_all(job.key.seed()).await?;
    loop {
        match receive(stream).await? {
            Report::Stats { sealed, .. } => job.sealed.set(job.sealed.get().saturating_add(sealed)),
            Report::Fault { mut message } => {
                message.truncate(message.floor_char_boundary(MAX_REPORT));
                record_fault(job, message);
                // The rank waits for this. When it dies, mpirun ends the others.
                if let Some(rank) = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()) {
                    tokio::spawn(async move {
                        tokio::time::sleep(FAULT_GRACE).await;
                        pidfd_send_signal(rank, Signal::KILL)
                    });
                }
            }
            Report::Silence { .. } => {}
            Report::Hello { .. } => bail!("a second hello"),
        }
    }
}

fn record_fault(job: &Job, message: String) {
    job.status.send_modify(|status| {
        if status.faults.len() == MAX_FAULTS {
            status.faults.remove(MAX_FAULTS / 2);
        }
        status.faults.push(message);
        status.fault_count += 1;
    });
}
