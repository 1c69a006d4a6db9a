//! Sessions with the job's other nodes: a link between the first node and each other, and packets between any two.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use secmpi_mesh::{Dialler, Events};
use secmpi_proto::control::PeerRequest;
use secmpi_proto::frame::receive;
use secmpi_proto::routes;
use secmpi_proto::session::Kind;
use secmpi_proto::status::Phase;
use secmpi_session::{Carrier, ConnectError, Connection, End, Health, Incoming, Pipe, Stream, begin, reply, splice};
use secmpi_wire::PublicKey;
use tokio::time::timeout;

use super::member::Member;
use super::state::Job;
use super::{daemons, deputy, volume};

/// How long a node tries to reach the first, before the job starts.
const LINK_LIMIT: Duration = Duration::from_secs(25);

fn dialler(job: &Job, member: &Member, node: usize) -> Dialler {
    let (grant, port) = (&member.grant, member.plan.nodes[node].port);
    let candidates = routes::candidates(&grant.addresses[grant.node], &grant.addresses[node]);
    Dialler {
        key: job.key.clone(),
        peer: grant.roster.nodes[node].key,
        addresses: candidates.into_iter().map(|ip| (ip, port).into()).collect(),
        known: None,
        detour: None,
    }
}

/// With the way through the first node, for a pair that a firewall keeps apart.
pub(super) fn dialler_with_detour(job: &Job, node: usize) -> Dialler {
    let member = job.member().expect("only a member has peers");
    let through = if member.is_first() { node } else { 0 };
    let detour = job.links.borrow().get(&through).cloned().filter(|_| node != 0).map(|link| (link, node));
    Dialler { detour, ..dialler(job, member, node) }
}

pub(super) async fn link_to_first(job: &Rc<Job>) -> Result<()> {
    let member = job.member()?;
    let pipe =
        secmpi_session::dial(Kind::Streams, member.plan.times.patience, None, dialler(job, member, 0).into_dial());
    if !matches!(timeout(LINK_LIMIT, pipe.until(|health| *health == Health::Up)).await, Ok(Ok(()))) {
        let (why, port) = (pipe.last_miss().unwrap_or_else(|| "no answer".into()), member.plan.nodes[0].port);
        pipe.close("it gave up");
        return Err(anyhow!("cannot reach {} ({why}): open TCP port {port} between the nodes", member.name(0)));
    }
    keep_link(job, 0, Connection::client(pipe));
    Ok(())
}

/// Takes a connection from another node of the roster, which came `from` an address or by a detour.
pub(crate) async fn admit(job: Rc<Job>, carrier: Carrier, from: Option<IpAddr>) -> Result<(), ConnectError> {
    let Ok(member) = job.member() else { return Ok(()) };
    let Some(node) = member.grant.roster.position(&carrier.peer) else { return Ok(()) };
    let binding = carrier.binding;
    match job.sessions.admit(carrier).await? {
        Some((_, pipe)) if job.is_erased() => pipe.close("it has erased the job"),
        Some((Kind::Packets, pipe)) => keep_packets(&job, node, pipe),
        Some((Kind::Attestation, pipe)) => job.spawn(deputy::answer(job.clone(), pipe, binding)),
        Some((Kind::Streams, pipe)) => {
            let (dialler, port) = (dialler(&job, member, node), member.plan.nodes[node].port);
            let known = from.map(|ip| SocketAddr::new(ip, port)).filter(|from| dialler.addresses.contains(from));
            if let Some(address) = known {
                let probe = Dialler { addresses: vec![address], known, ..dialler }.into_dial();
                job.spawn(secmpi_session::probe_when_cut(pipe.clone(), probe));
            }
            keep_link(&job, node, Connection::server(pipe));
        }
        None => {}
    }
    Ok(())
}

fn keep_link(job: &Rc<Job>, node: usize, (link, mut incoming): (Connection, Incoming)) {
    watch(job, node, link.pipe.clone(), |_| true);
    job.links.borrow_mut().insert(node, link);
    let served = job.clone();
    job.spawn(async move {
        while let Some(stream) = incoming.recv().await {
            served.spawn(answer(served.clone(), node, stream));
        }
    });
}

fn keep_packets(job: &Rc<Job>, node: usize, pipe: Pipe) {
    // A node that has erased the job says so on its link, if the job is not yet over.
    watch(job, node, pipe.clone(), |end| !matches!(end, End::Closed(_)));
    if let Some(router) = job.member.get().and_then(|member| member.router.clone()) {
        job.spawn(async move { router.serve(node, &pipe).await });
    }
}

/// Reports a session's outages, and ends the job if it ends in a way that `is_failure`.
fn watch(job: &Rc<Job>, node: usize, pipe: Pipe, is_failure: fn(&End) -> bool) {
    job.pipes.borrow_mut().push(pipe.clone());
    let watched = job.clone();
    job.spawn(async move {
        let end = pipe.report_outages(|is_silent| watched.set_silent(node, is_silent)).await;
        if let (Ok(member), true) = (watched.member(), is_failure(&end)) {
            watched.end(Some(format!("{} lost its link to {}: {end}", member.own_name(), member.name(node))));
        }
    });
}

async fn answer(job: Rc<Job>, from: usize, mut stream: Stream) -> Result<()> {
    match receive(&mut stream).await? {
        PeerRequest::Start => job.advance(Phase::Running),
        PeerRequest::Stop => job.stop(),
        PeerRequest::End(failure) => job.end(failure),
        PeerRequest::Daemon(line) => return daemons::run(&job, line, stream).await,
        PeerRequest::DaemonPort(port) => return daemons::connect(&job, port, stream).await,
        PeerRequest::Volume => return volume::serve(&job, from, stream).await,
        PeerRequest::Rank(_) => return reply(&mut stream, Err::<(), _>(anyhow!("mpirun starts the ranks here"))).await,
        PeerRequest::Agent(node) => return take_detour(job, node, stream).await,
    }
    reply(&mut stream, anyhow::Ok(())).await
}

async fn take_detour(job: Rc<Job>, node: usize, mut stream: Stream) -> Result<()> {
    let grant = job.member()?.grant.clone();
    if node == grant.node {
        reply(&mut stream, anyhow::Ok(())).await?;
        let is_member = move |peer: &PublicKey| grant.roster.position(peer).is_some();
        let carrier = secmpi_session::accept(stream, job.key.clone(), is_member).await?;
        return Ok(admit(job, carrier, None).await?);
    }
    let link = job.links.borrow().get(&node).cloned().context("there is no link to that node");
    let onward = async { Ok(link?.call::<()>(&PeerRequest::Agent(node)).await?.1) };
    let onward = begin::<_, anyhow::Error>(&mut stream, onward.await).await?;
    splice(stream, onward).await;
    Ok(())
}

/// The job, as its private network sees it.
pub(super) struct Network(pub Rc<Job>);

impl Events for Network {
    fn open(&self, node: usize) -> Pipe {
        let dial = dialler_with_detour(&self.0, node).into_dial();
        let pipe = secmpi_session::dial(Kind::Packets, self.0.times().patience, None, dial);
        keep_packets(&self.0, node, pipe.clone());
        pipe
    }

    fn blocked(&self, wanted: String) {
        self.0.note_blocked(wanted);
    }
}
