//! The handshake that opens a connection.

use std::io;
use std::sync::Arc;

use secmpi_proto::control::ALPN;
use secmpi_wire::{PublicKey, SigningKey, tls};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::rustls::{AlertDescription, ConnectionCommon, Error};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::mux::{self, Connection, Incoming};

/// A connection whose other end proved its key.
pub struct Secured {
    pub connection: Connection,
    pub incoming: Incoming,
    pub peer: PublicKey,
    /// The same at both ends of this connection, and on no other.
    pub binding: [u8; 32],
}

/// Shakes hands as the client, with a server whose key `admit` accepts.
pub async fn connect(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    key: Arc<SigningKey>,
    admit: impl Fn(&PublicKey) -> bool + Send + Sync + 'static,
) -> io::Result<Secured> {
    let connector = TlsConnector::from(tls::client_config(key, ALPN, admit));
    let stream = connector
        .connect(tls::server_name(), stream)
        .await
        .map_err(|error| io::Error::new(error.kind(), explain(&error)))?;
    let (peer, binding) = identify(stream.get_ref().1)?;
    let (connection, incoming) = mux::start(stream, mux::Side::Client);
    Ok(Secured { connection, incoming, peer, binding })
}

/// Shakes hands as the server, with a client whose key `admit` accepts.
pub async fn accept(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    key: Arc<SigningKey>,
    admit: impl Fn(&PublicKey) -> bool + Send + Sync + 'static,
) -> io::Result<Secured> {
    let stream = TlsAcceptor::from(tls::server_config(key, ALPN, admit)).accept(stream).await?;
    let (peer, binding) = identify(stream.get_ref().1)?;
    let (connection, incoming) = mux::start(stream, mux::Side::Server);
    Ok(Secured { connection, incoming, peer, binding })
}

fn identify<Side>(session: &ConnectionCommon<Side>) -> io::Result<(PublicKey, [u8; 32])> {
    let peer = tls::peer_key(session).ok_or_else(|| io::Error::other("the peer proved no key"))?;
    Ok((peer, tls::channel_binding(session).map_err(io::Error::other)?))
}

/// Why a connection failed, in the user's terms.
pub(crate) fn explain(error: &io::Error) -> String {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::AlertReceived(AlertDescription::AccessDenied)) => {
            "the agent refused this key: it is not the key of one of its owners".into()
        }
        Some(Error::AlertReceived(AlertDescription::NoApplicationProtocol)) => {
            "the agent is of another version of secmpi: install the same on every node".into()
        }
        Some(Error::InvalidCertificate(_)) => "another node answered, or the same node in another job".into(),
        Some(Error::DecryptError | Error::InvalidMessage(_) | Error::AlertReceived(AlertDescription::BadRecordMac)) => {
            "authentication failed: the stream was altered on its way".into()
        }
        _ if error.kind() == io::ErrorKind::UnexpectedEof => "the connection was closed".into(),
        _ => error.to_string(),
    }
}
