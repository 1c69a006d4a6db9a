//! A listener that admits the holder of one key, and nobody else.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::stream::{self, LocalBoxStream, StreamExt};
use secmpi_session::{Pipe, Sessions};
use secmpi_wire::{PublicKey, SigningKey};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{sleep, timeout};

use crate::runtime::ACCEPT_PAUSE;

/// Further connections wait, so that strangers cannot use up the process's descriptors.
const MAX_HANDSHAKES: usize = 64;
/// Long enough for an emulated VM on a busy machine.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct OnePeer {
    own_key: Arc<SigningKey>,
    peer: PublicKey,
    sessions: Sessions,
}

impl OnePeer {
    pub fn new(own_key: Arc<SigningKey>, peer: PublicKey) -> Self {
        Self { own_key, peer, sessions: Sessions::default() }
    }

    /// The sessions that the peer begins on the connections of `accept`. They can resume while this stream is polled.
    pub fn sessions<S>(&self, accept: impl AsyncFn() -> io::Result<S> + 'static) -> LocalBoxStream<'static, Pipe>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let connections = stream::unfold(accept, async |accept| Some((next_connection(&accept).await, accept)));
        let this = self.clone();
        let handshakes = connections.map(move |connection| timeout(HANDSHAKE_LIMIT, this.clone().admit(connection)));
        let new_session = async |outcome| match outcome {
            Ok(Ok(session)) => session,
            // The level is below what the agent's log keeps, or a stranger could fill that.
            Ok(Err(error)) => {
                tracing::trace!("a connection was not admitted: {error:#}");
                None
            }
            Err(_) => {
                tracing::trace!("a handshake took too long");
                None
            }
        };
        handshakes.buffer_unordered(MAX_HANDSHAKES).filter_map(new_session).boxed_local()
    }

    /// `None` if the connection resumes an earlier session.
    async fn admit(self, connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<Option<Pipe>> {
        let peer = self.peer;
        let carrier = secmpi_session::accept(connection, self.own_key, move |key: &PublicKey| *key == peer).await?;
        Ok(self.sessions.admit(carrier).await?.map(|(_, pipe)| pipe))
    }
}

async fn next_connection<S>(accept: &impl AsyncFn() -> io::Result<S>) -> S {
    loop {
        match accept().await {
            Ok(connection) => return connection,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use secmpi_proto::session::SessionKind;
    use tokio::net::{TcpListener, TcpStream};

    use super::*;

    #[tokio::test]
    async fn another_key_is_refused_and_a_silent_stranger_does_not_keep_the_peer_out() {
        let [own_key, peer, stranger] = [(); 3].map(|()| Arc::new(SigningKey::generate().unwrap()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut sessions = OnePeer::new(own_key, peer.public()).sessions(async move || Ok(listener.accept().await?.0));

        let is_admitted = async |key| {
            let connection = TcpStream::connect(address).await.unwrap();
            let Ok(carrier) = secmpi_session::connect(connection, key, |_| true).await else { return false };
            secmpi_session::dial_once(SessionKind::Streams, 60, carrier).until_up().await.is_ok()
        };
        let _silent = TcpStream::connect(address).await.unwrap();
        tokio::select! {
            _ = sessions.next() => panic!("a stranger has begun a session"),
            is_admitted = is_admitted(stranger) => assert!(!is_admitted),
        }
        let (session, is_admitted) = tokio::join!(sessions.next(), is_admitted(peer));
        assert!(session.is_some() && is_admitted);
    }
}
