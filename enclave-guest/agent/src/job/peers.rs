//! The ways to the job's other nodes, and the sessions that carry its private network's packets.

use std::rc::Rc;

use anyhow::{Context, Result};
use secmpi_mesh::{Dialler, Events};
use secmpi_node::Observation;
use secmpi_node_runtime::{Platform, admit_peer, watch_peer};
use secmpi_proto::liveness::Loss;
use secmpi_proto::peer::ConnectToAgent;
use secmpi_proto::routes;
use secmpi_proto::session::SessionKind;
use secmpi_session::{Connection, Pipe, Stream, accept_call, reply, splice};
use secmpi_wire::PublicKey;

use super::state::{Job, Resources};

/// The way to another node: by its own addresses, or through the first node if a firewall keeps the two apart.
pub(crate) fn dialler(job: &Job, node: usize) -> Result<Dialler> {
    let member = job.local.member()?;
    let grant = &member.grant;
    let port = member.plan.nodes[node].port;
    let candidates = routes::candidates(&grant.addresses[grant.node], &grant.addresses[node]);
    // The first node asks the peer itself, over their link. Every other node asks the first.
    let relay = match (grant.node, node) {
        (_, 0) => None,
        (0, _) => job.link(node),
        _ => job.link(0),
    };
    Ok(Dialler {
        key: job.key.clone(),
        peer: grant.roster.nodes[node].key,
        addresses: candidates.into_iter().map(|ip| (ip, port).into()).collect(),
        detour: relay.map(|link| (link, node)),
    })
}

/// A session for requests to `node`: the link to it if there is one, and otherwise one that lasts as long as the job.
pub(super) fn connection_to(job: &Rc<Job>, node: usize) -> Result<Connection> {
    if let Some(connection) = job.link(node).or_else(|| job.local.sessions.borrow().get(&node).cloned()) {
        return Ok(connection);
    }
    let patience = job.admission()?.plan.times.patience;
    let pipe = secmpi_session::dial(SessionKind::Requests, patience, None, dialler(job, node)?.into_dial());
    // A node that closes this session has erased the job, and says so on its link if that is a failure.
    watch_peer(job, node, pipe.clone(), |loss| !matches!(loss, Loss::Closed(_)));
    let (connection, _) = Connection::client(pipe);
    job.local.sessions.borrow_mut().insert(node, connection.clone());
    Ok(connection)
}

/// A session for what can also be had elsewhere. It waits out no outage, and ends when it is dropped.
pub(super) struct BriefSession {
    pub connection: Connection,
}

impl BriefSession {
    /// In seconds of silence.
    const PATIENCE: u32 = 15;

    pub async fn begin(dialler: Dialler) -> Result<Self> {
        let carrier = dialler.into_dial()().await?;
        let pipe = secmpi_session::dial_once(SessionKind::Requests, Self::PATIENCE, carrier);
        Ok(Self { connection: Connection::client(pipe).0 })
    }
}

impl Drop for BriefSession {
    fn drop(&mut self) {
        self.connection.pipe.close("the copy is over");
    }
}

/// Answers [`ConnectToAgent`]: takes the connection if it is for this node, and else passes it on.
pub(crate) async fn relay<P>(platform: Rc<P>, job: Rc<Job>, node: usize, mut stream: Stream) -> Result<()>
where
    P: Platform<Local = Resources>,
{
    let grant = job.local.member()?.grant.clone();
    if node == grant.node {
        reply::<ConnectToAgent>(&mut stream, Ok(())).await?;
        let is_member = move |peer: &PublicKey| grant.roster.position(peer).is_some();
        let carrier = secmpi_session::accept(stream, job.key.clone(), is_member).await?;
        return admit_peer(&platform, &job, carrier).await;
    }
    let connect = async {
        let link = job.link(node).context("there is no link to that node")?;
        anyhow::Ok(link.open(ConnectToAgent(node)).await?)
    };
    let onward = accept_call::<ConnectToAgent, _>(&mut stream, connect.await).await?;
    splice(stream, onward).await;
    Ok(())
}

/// Hands the packets of a session with `node` to the job.
pub(crate) fn serve_packets(job: &Rc<Job>, node: usize, pipe: Pipe) {
    // A node that closes this session has erased the job, and says so on its link if that is a failure.
    watch_peer(job, node, pipe.clone(), |loss| !matches!(loss, Loss::Closed(_)));
    if let Some(router) = job.local.member.get().and_then(|member| member.router.as_ref()) {
        router.serve(node, pipe);
    }
}

/// The job, as its private network sees it.
pub(super) struct Network(pub Rc<Job>);

impl Events for Network {
    fn open(&self, node: usize) {
        let job = &self.0;
        let admission = job.admission().expect("only a node with a roster has a private network");
        let dial = dialler(job, node).expect("the router starts after the sandbox").into_dial();
        let pipe = secmpi_session::dial(SessionKind::Packets, admission.plan.times.patience, None, dial);
        serve_packets(job, node, pipe);
    }

    fn blocked(&self, wanted: String) {
        self.0.observe(Observation::Blocked(wanted));
    }
}
