//! How a job ends on a node: its grace period, the end of its processes, and word of both to the other nodes.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use secmpi_proto::control::PeerRequest;
use secmpi_proto::status::Phase;
use tokio::time::{sleep, timeout};

use super::member::Member;
use super::state::Job;

/// A scheduler that signals every process of a job has done so within this time.
pub(super) const SIGNAL_SPREAD: Duration = Duration::from_millis(300);
/// How long a launcher that is itself ending may take to see its ranks end.
const REAP_LIMIT: Duration = Duration::from_secs(3);
/// How long the last reports of ended ranks may take to be read.
const REPORT_LIMIT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(50);

pub(super) async fn live(job: Rc<Job>) -> Result<()> {
    let member = job.member()?;
    tokio::select! {
        () = job.until(Phase::Stopping) => {}
        why = member.sandbox.lost() => job.end(Some(format!("{} lost the job's sandbox: {why}", member.own_name()))),
    }
    if job.phase() == Phase::Stopping {
        tell_peers(&job, &PeerRequest::Stop);
        tokio::select! {
            _ = timeout(Duration::from_secs(member.plan.times.grace.into()), grace(&job, member)) => {}
            () = job.until(Phase::Ending) => {}
        }
        job.advance(Phase::Ending);
    } else {
        let failure = job.status.borrow().failure.clone();
        tell_peers(&job, &PeerRequest::End(failure.clone()));
        if failure.is_none() {
            let _ = timeout(REAP_LIMIT, poll(async || job.ledger.borrow().running() == 0)).await;
        }
    }
    let ranks = job.ledger.borrow().tally();
    member.sandbox.kill_all().await;
    let _ = timeout(REPORT_LIMIT, job.connected_ranks.subscribe().wait_for(|&count| count == 0)).await;
    job.status.send_modify(|status| status.ranks = ranks);
    job.advance(Phase::Over);
    Ok(())
}

/// Returns when the job's processes have ended by themselves. The guard keeps launchers from acting on the signal.
async fn grace(job: &Job, member: &Member) {
    // A second signal could interrupt the checkpoint that the first began.
    sleep(SIGNAL_SPREAD).await;
    if job.terminated.get().is_none_or(|when| when.elapsed() > 4 * SIGNAL_SPREAD) {
        let _ = member.sandbox.signal_all(libc::SIGTERM, &[]).await;
    }
    // An interactive shell ignores `SIGTERM`.
    if job.program.terminal.get().is_some() {
        job.program.signal(libc::SIGHUP);
    }
    poll(async || member.sandbox.is_empty().await).await;
}

async fn poll(condition: impl AsyncFn() -> bool) {
    while !condition().await {
        sleep(POLL).await;
    }
}

/// Through the first node this reaches all. A node that is cut off hears it when its link is back.
fn tell_peers(job: &Job, request: &PeerRequest) {
    for link in job.links.borrow().values() {
        let (link, request) = (link.clone(), request.clone());
        job.spawn(async move { link.call::<()>(&request).await.map(drop) });
    }
}
