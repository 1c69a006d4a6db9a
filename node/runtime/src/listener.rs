//! Whom an agent lets in: its owners, and the other nodes of its present job.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use secmpi_proto::login::GET_FILE;
use secmpi_wire::PublicKey;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::agent::Agent;
use crate::platform::Platform;
use crate::strangers::{HasSpoken, Strangers};
use crate::{owner, peers};

/// Long enough for an emulated node on a busy machine.
pub const HANDSHAKE_LIMIT: Duration = Duration::from_secs(60);

/// Takes the connections that the platform accepts in one place.
pub struct Listener<P: Platform> {
    agent: Rc<Agent<P>>,
    strangers: Strangers,
}

impl<P: Platform> Listener<P> {
    pub fn new(agent: Rc<Agent<P>>) -> Self {
        Self { agent, strangers: Strangers::default() }
    }

    /// Shakes hands with whoever has connected, in a task of its own.
    pub fn take(&self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        self.strangers.make_room(P::MAX_HANDSHAKES + self.room_for_peers());
        let has_spoken = HasSpoken::default();
        let admission = timeout(HANDSHAKE_LIMIT, hear_out(self.agent.clone(), stream, has_spoken.clone()));
        let handshake = spawn_local(async move {
            // Below the level that the agent's log keeps, or a stranger could push the job's own lines out of it.
            match admission.await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => tracing::trace!(%error, "a connection was not admitted"),
                Err(_) => tracing::trace!("a handshake took too long"),
            }
        });
        self.strangers.add(handshake.abort_handle(), has_spoken);
    }

    /// All nodes of the job may call at once, each at all of this node's addresses.
    fn room_for_peers(&self) -> usize {
        let Some(job) = self.agent.job() else { return 0 };
        let Ok(admission) = job.admission() else { return 0 };
        let nodes = &admission.plan.nodes;
        nodes.len() * nodes[admission.node].addresses.len().max(1)
    }

    /// Shakes hands on a connection that must be an owner's or a peer's, such as the login that started the agent.
    pub async fn admit(&self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<()> {
        admit(self.agent.clone(), stream).await
    }

    /// Makes room for a new connection.
    pub fn drop_oldest_handshake(&self) {
        self.strangers.drop_one();
    }
}

/// Nothing is set up for a connection until it has sent something.
async fn hear_out<P: Platform>(
    agent: Rc<Agent<P>>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    has_spoken: HasSpoken,
) -> Result<()> {
    // Later reads are longer than this buffer, and so go past it.
    let mut stream = BufReader::with_capacity(1, stream);
    let wants_file = stream.fill_buf().await? == &GET_FILE.as_bytes()[..1];
    has_spoken.set(true);
    if let Some(job) = agent.job().filter(|_| wants_file) {
        return Box::pin(agent.platform.send_own_file(&job, stream)).await;
    }
    Box::pin(admit(agent, stream)).await
}

async fn admit<P: Platform>(
    agent: Rc<Agent<P>>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<()> {
    let key = agent.key();
    let job = agent.job();
    let mut known = agent.owners.clone();
    if let Some(admission) = job.as_ref().and_then(|job| job.admission().ok()) {
        known.extend(admission.roster.nodes.iter().map(|node| node.key));
    }
    let carrier = secmpi_session::accept(stream, key.clone(), move |peer: &PublicKey| known.contains(peer)).await?;

    let peer = carrier.peer;
    let exporter = carrier.binding;
    if let Some(job) = job.filter(|_| !agent.owners.contains(&peer)) {
        return peers::admit_peer(&agent.platform, &job, carrier).await;
    }
    if let Some((_, pipe)) = agent.owner_sessions.admit(carrier).await? {
        owner::serve(agent, pipe, peer, key.public(), exporter);
    }
    Ok(())
}
