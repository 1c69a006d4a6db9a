//! The links between a job's first VM and each other.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::FutureExt;
use secmpi_proto::control::PeerRequest;
use secmpi_proto::frame::receive;
use secmpi_proto::session::Kind;
use secmpi_proto::status::Phase;
use secmpi_session::{Carrier, ConnectError, Connection, Health, Incoming, Stream, begin, reply};
use tokio::time::timeout;

use crate::host;
use crate::job::Job;

/// Long enough for an emulated node on a busy machine.
pub(crate) const HANDSHAKE_LIMIT: Duration = Duration::from_secs(60);

pub(crate) async fn link_to_first(job: &Rc<Job>) -> Result<()> {
    let member = job.member()?;
    let (frames, key, address, first) =
        (job.vm.frames.clone(), job.key.clone(), member.addresses[0], member.roster.nodes[0].key);
    let dial = move || {
        let handshake = secmpi_session::connect(frames.connect(address), key.clone(), move |peer| *peer == first);
        async {
            timeout(HANDSHAKE_LIMIT, handshake).await.unwrap_or(Err(ConnectError::Unreachable("no answer".into())))
        }
        .boxed()
    };
    let pipe = secmpi_session::dial(Kind::Streams, member.plan.times.patience, None, dial);
    keep(job, 0, Connection::client(pipe.clone()));
    let linked = timeout(HANDSHAKE_LIMIT, pipe.until(|health| *health == Health::Up)).await.ok().and_then(Result::ok);
    linked.ok_or_else(|| anyhow!("cannot reach {}: {}", member.name(0), pipe.last_miss().unwrap_or("no answer".into())))
}

/// Takes a connection from another VM of the roster.
pub(crate) async fn admit(job: Rc<Job>, carrier: Carrier) -> Result<(), ConnectError> {
    let Some(node) = job.member.get().and_then(|member| member.roster.position(&carrier.peer)) else { return Ok(()) };
    if let Some((_, pipe)) = job.sessions.admit(carrier).await? {
        keep(&job, node, Connection::server(pipe));
    }
    Ok(())
}

fn keep(job: &Rc<Job>, node: usize, (link, mut incoming): (Connection, Incoming)) {
    let (watched, served, pipe) = (job.clone(), job.clone(), link.pipe.clone());
    job.links.borrow_mut().insert(node, link);
    job.spawn(async move {
        let note = |is_silent| {
            watched.status.send_modify(|status| {
                status.silent.retain(|&other| other != node);
                status.silent.extend(Some(node).filter(|_| is_silent));
            })
        };
        let (end, member) = (pipe.report_outages(note).await, watched.member()?);
        watched.end(Some(format!("{} lost its link to {}: {end}", member.name(member.node), member.name(node))));
        anyhow::Ok(())
    });
    job.spawn(async move {
        while let Some(stream) = incoming.recv().await {
            served.spawn(answer(served.clone(), stream));
        }
    });
}

async fn answer(job: Rc<Job>, mut stream: Stream) -> Result<()> {
    match receive(&mut stream).await? {
        PeerRequest::Start => job.advance(Phase::Running),
        PeerRequest::Stop => job.stop(),
        PeerRequest::End(failure) => job.end(failure),
        PeerRequest::Rank(launch) => {
            let started = begin(&mut stream, host::start(&job, launch)).await?;
            return host::attend(job, started, stream).await;
        }
        _ => return reply(&mut stream, Err::<(), _>(anyhow!("a Kitten VM cannot do that"))).await,
    }
    reply(&mut stream, anyhow::Ok(())).await
}
