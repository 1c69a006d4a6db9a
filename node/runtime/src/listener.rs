//! Whom an agent lets in: its owners, and the other nodes of its present job.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use secmpi_wire::PublicKey;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::timeout;

use crate::agent::Agent;
use crate::platform::Platform;
use crate::{owner, peers};

/// Long enough for an emulated node on a busy machine.
pub const HANDSHAKE_LIMIT: Duration = Duration::from_secs(60);

/// Takes the connections that the platform accepts in one place.
pub struct Listener<P: Platform> {
    agent: Rc<Agent<P>>,
    /// Oldest first.
    handshakes: RefCell<VecDeque<AbortHandle>>,
}

impl<P: Platform> Listener<P> {
    pub fn new(agent: Rc<Agent<P>>) -> Self {
        Self { agent, handshakes: RefCell::default() }
    }

    /// Shakes hands with whoever has connected, in a task of its own.
    pub fn take(&self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        self.handshakes.borrow_mut().retain(|handshake| !handshake.is_finished());
        if self.handshakes.borrow().len() >= P::MAX_HANDSHAKES {
            self.drop_oldest_handshake();
        }
        let admission = timeout(HANDSHAKE_LIMIT, admit(self.agent.clone(), stream));
        let handshake = spawn_local(async move {
            // Below the level that the agent's log keeps, or a stranger could push the job's own lines out of it.
            match admission.await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => tracing::trace!(%error, "a connection was not admitted"),
                Err(_) => tracing::trace!("a handshake took too long"),
            }
        });
        self.handshakes.borrow_mut().push_back(handshake.abort_handle());
    }

    /// Shakes hands on a connection that must be an owner's or a peer's, such as the login that started the agent.
    pub async fn admit(&self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<()> {
        admit(self.agent.clone(), stream).await
    }

    /// Makes room for a new connection.
    pub fn drop_oldest_handshake(&self) {
        if let Some(oldest) = self.handshakes.borrow_mut().pop_front() {
            oldest.abort();
        }
    }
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
