//! One TLS connection, and the ways in which it fails.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use secmpi_proto::session::ALPN;
use secmpi_wire::{PublicKey, SigningKey, tls};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::rustls::{AlertDescription, ConnectionCommon, Error};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::buffered::Buffered;

/// A connection whose other end proved its key.
pub struct Carrier {
    pub(crate) stream: Box<TlsStream<Buffered>>,
    pub peer: PublicKey,
    /// The same at both ends of this connection, and on no other.
    pub binding: [u8; 32],
}

/// Why there is no connection, in the user's terms.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ConnectError {
    /// This says nothing about the peer.
    #[error("{0}")]
    Unreachable(String),
    /// The peer's machine answers, and nothing listens; or a firewall says so.
    #[error("{0}")]
    Refused(String),
    /// What answers in the peer's place shows that it is no more.
    #[error("{0}")]
    Gone(String),
    #[error("authentication failed: the stream was altered on its way")]
    Altered,
}

impl From<io::Error> for ConnectError {
    fn from(error: io::Error) -> Self {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(Error::AlertReceived(AlertDescription::AccessDenied)) => {
                Self::Gone("the agent refused this key: it is not the key of one of its owners".into())
            }
            Some(Error::AlertReceived(AlertDescription::NoApplicationProtocol)) => {
                Self::Gone("the agent is of another version of secmpi: install the same on every node".into())
            }
            Some(Error::InvalidCertificate(_)) => {
                Self::Gone("another node answered, or the same node in another job".into())
            }
            Some(
                Error::DecryptError | Error::InvalidMessage(_) | Error::AlertReceived(AlertDescription::BadRecordMac),
            ) => Self::Altered,
            _ if error.kind() == ErrorKind::UnexpectedEof => Self::Unreachable("the connection was closed".into()),
            _ if error.kind() == ErrorKind::ConnectionRefused => Self::Refused(error.to_string()),
            _ => Self::Unreachable(error.to_string()),
        }
    }
}

/// Shakes hands as the client, with a server whose key `admit` accepts.
pub async fn connect(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    key: Arc<SigningKey>,
    admit: impl Fn(&PublicKey) -> bool + Send + Sync + 'static,
) -> Result<Carrier, ConnectError> {
    let connector = TlsConnector::from(tls::client_config(key, ALPN, admit));
    let handshake = Box::pin(connector.connect(tls::server_name(), Buffered::new(stream)));
    // Until the peer has proved its key, nonsense is only a sign that someone else answered.
    let mut stream = handshake.await.map_err(|error| match error.into() {
        ConnectError::Altered => ConnectError::Unreachable("what answered is not an agent".into()),
        miss => miss,
    })?;
    let (peer, binding) = identify(stream.get_mut().1)?;
    Ok(Carrier { stream: Box::new(stream.into()), peer, binding })
}

/// Shakes hands as the server, with a client whose key `admit` accepts.
pub async fn accept(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    key: Arc<SigningKey>,
    admit: impl Fn(&PublicKey) -> bool + Send + Sync + 'static,
) -> Result<Carrier, ConnectError> {
    let acceptor = TlsAcceptor::from(tls::server_config(key, ALPN, admit));
    let mut stream = Box::pin(acceptor.accept(Buffered::new(stream))).await?;
    let (peer, binding) = identify(stream.get_mut().1)?;
    Ok(Carrier { stream: Box::new(stream.into()), peer, binding })
}

fn identify<Side>(connection: &mut ConnectionCommon<Side>) -> io::Result<(PublicKey, [u8; 32])> {
    // The writer bounds what it hands over, and each batch should leave in one system call.
    connection.set_buffer_limit(None);
    let peer = tls::peer_key(connection).ok_or_else(|| io::Error::other("the peer proved no key"))?;
    Ok((peer, tls::channel_binding(connection).map_err(io::Error::other)?))
}
