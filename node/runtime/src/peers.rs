//! The links between the job's first node and each other node, and the requests that nodes make of each other.

use std::rc::Rc;

use anyhow::{Result, bail};
use secmpi_node::Event;
use secmpi_proto::frame::receive;
use secmpi_proto::liveness::Loss;
use secmpi_proto::peer::{Notice, PeerRequest};
use secmpi_proto::session::SessionKind;
use secmpi_proto::status::Phase;
use secmpi_session::{Carrier, Connection, Incoming, Pipe, Stream, reply};
use tokio::time::timeout;

use crate::job::Job;
use crate::platform::Platform;

pub(crate) const ERASED: &str = "it has erased the job";

pub(crate) async fn link_to_first<P: Platform>(platform: &Rc<P>, job: &Rc<Job<P::Local>>) -> Result<()> {
    let admission = job.admission()?;
    let patience = admission.plan.times.patience;
    let pipe = secmpi_session::dial(SessionKind::Streams, patience, None, platform.dial_first_node(job)?);
    let is_linked = matches!(timeout(P::LINK_LIMIT, pipe.until_up()).await, Ok(Ok(())));
    if !is_linked {
        let why = pipe.last_connect_error().unwrap_or_else(|| "no answer".into());
        pipe.close("it gave up");
        bail!("cannot reach {} ({why}): {}", admission.name(0), platform.advice_for_link(admission.plan.nodes[0].port));
    }
    keep_link(platform, job, 0, Connection::client(pipe));
    Ok(())
}

/// Takes a connection whose other end has proved a key of the job's roster.
pub async fn admit_peer<P: Platform>(platform: &Rc<P>, job: &Rc<Job<P::Local>>, carrier: Carrier) -> Result<()> {
    let Some(node) = job.admission()?.roster.position(&carrier.peer) else { bail!("the peer is not on the roster") };
    let exporter = carrier.binding;
    let Some((kind, pipe)) = job.peer_sessions.admit(carrier).await? else { return Ok(()) };
    match kind {
        _ if job.phase() == Phase::Erased => pipe.close(ERASED),
        SessionKind::Streams => keep_link(platform, job, node, Connection::server(pipe)),
        SessionKind::Requests => {
            // The node that has begun this session watches it.
            let mut pipes = job.peer_pipes.borrow_mut();
            pipes.retain(|pipe| pipe.loss().is_none());
            pipes.push(pipe.clone());
            serve_requests(platform, job, node, Connection::server(pipe).1);
        }
        _ => platform.take_peer_session(job, node, kind, pipe, exporter),
    }
    Ok(())
}

fn keep_link<P: Platform>(platform: &Rc<P>, job: &Rc<Job<P::Local>>, node: usize, ends: (Connection, Incoming)) {
    let (link, incoming) = ends;
    tracing::info!(node, "linked to a peer");
    watch_peer(job, node, link.pipe.clone(), |_| true);
    job.links.borrow_mut().insert(node, link);
    serve_requests(platform, job, node, incoming);
}

fn serve_requests<P: Platform>(platform: &Rc<P>, job: &Rc<Job<P::Local>>, node: usize, mut incoming: Incoming) {
    let platform = platform.clone();
    let served = job.clone();
    job.spawn("link", async move {
        while let Some(stream) = incoming.recv().await {
            served.spawn("peer's request", answer(platform.clone(), served.clone(), node, stream));
        }
        Ok(())
    });
}

/// Reports the outages of a session with `node`, and its end if that `is_failure`. Erasing the job closes the session.
pub fn watch_peer<L: 'static>(job: &Rc<Job<L>>, node: usize, pipe: Pipe, is_failure: fn(&Loss) -> bool) {
    if job.phase() == Phase::Erased {
        return pipe.close(ERASED);
    }
    job.peer_pipes.borrow_mut().push(pipe.clone());
    let watched = job.clone();
    job.spawn("peer's liveness", async move {
        let report = |is_silent| {
            tracing::info!(node, is_silent, "a peer's liveness has changed");
            watched.handle(Event::PeerSilence { node, is_silent });
        };
        let loss = pipe.report_outages(report).await;
        tracing::info!(node, %loss, "a session with a peer has ended");
        if is_failure(&loss) {
            watched.handle(Event::PeerLost { node, loss });
        }
        Ok(())
    });
}

async fn answer<P: Platform>(platform: Rc<P>, job: Rc<Job<P::Local>>, from: usize, mut stream: Stream) -> Result<()> {
    let request: PeerRequest = receive(&mut stream).await?;
    tracing::debug!(node = from, request = request.name(), "a peer asks");
    let PeerRequest::Notice(notice) = request else {
        return platform.answer_peer(job, from, request, stream).await;
    };
    // A node whose job has ended cannot promise to run it.
    let answer = if notice == Notice::Start { job.ensure_not_over() } else { Ok(()) };
    job.handle(if notice == Notice::Sealed { Event::PeerSealed(from) } else { Event::Peer(notice) });
    Ok(reply::<Notice>(&mut stream, answer.map_err(Into::into)).await?)
}

/// Sends a notice over every link. A node that is cut off gets it when its link is back.
pub(crate) fn notify<L: 'static>(job: &Rc<Job<L>>, notice: &Notice) {
    for (node, link) in job.links.borrow().clone() {
        let notice = notice.clone();
        let notifier = job.clone();
        job.spawn("notice", async move {
            let is_start = notice == Notice::Start;
            // If this fails, the node has sent its own notice of the end, or its link is reported lost.
            link.call(notice).await?;
            if is_start {
                notifier.handle(Event::PeerCommitted(node));
            }
            Ok(())
        });
    }
}
