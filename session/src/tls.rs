//! One TLS connection, and the ways in which it fails.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use secmpi_proto::liveness::Loss;
use secmpi_proto::session::ALPN;
use secmpi_wire::{PublicKey, SigningKey, tls};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::rustls::{AlertDescription, ConnectionCommon, Error};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::buffered::Buffered;

pub(crate) const ANOTHER_KEY: &str = "another node answered, or the same node in another job";

/// A connection whose other end proved its key.
pub struct Carrier {
    pub(crate) stream: Box<TlsStream<Buffered>>,
    pub peer: PublicKey,
    /// The same at both ends of this connection, and on no other.
    pub binding: [u8; 32],
}

pub const ALTERED: &str = "authentication failed: the stream was altered on its way";

/// What a failed connection shows about its peer. It never shows that the peer is gone: anybody can refuse a
/// connection, or answer it with another key.
pub fn classify(error: io::Error) -> Loss {
    let why = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::DecryptError | Error::InvalidMessage(_) | Error::AlertReceived(AlertDescription::BadRecordMac)) => {
            return Loss::Untrusted(ALTERED.into());
        }
        Some(Error::AlertReceived(AlertDescription::AccessDenied)) => {
            "the agent refused this key: it is not the key of one of its owners; `secmpi attest key` prints yours, \
             for the agent's --owner"
                .into()
        }
        Some(Error::AlertReceived(AlertDescription::NoApplicationProtocol)) => {
            "the agent is of another version of secmpi: install the same version on every node".into()
        }
        Some(Error::InvalidCertificate(_)) => ANOTHER_KEY.into(),
        _ if error.kind() == ErrorKind::UnexpectedEof => "the connection was closed".into(),
        _ => error.to_string(),
    };
    Loss::Unreachable(why)
}

/// Shakes hands as the client, with a server whose key `admit` accepts.
pub async fn connect(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    key: Arc<SigningKey>,
    admit: impl Fn(&PublicKey) -> bool + Send + Sync + 'static,
) -> Result<Carrier, Loss> {
    let connector = TlsConnector::from(tls::client_config(key, ALPN, admit));
    let handshake = Box::pin(connector.connect(tls::server_name(), Buffered::new(stream)));
    // Until the peer has proved its key, nonsense is only a sign that someone else answered.
    let mut stream = handshake.await.map_err(|error| match classify(error) {
        Loss::Untrusted(_) => Loss::Unreachable("what answered is not an agent: check the address and the port".into()),
        loss => loss,
    })?;
    let (peer, binding) = identify(stream.get_mut().1).map_err(classify)?;
    Ok(Carrier { stream: Box::new(stream.into()), peer, binding })
}

/// Shakes hands as the server, with a client whose key `admit` accepts.
pub async fn accept(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    key: Arc<SigningKey>,
    admit: impl Fn(&PublicKey) -> bool + Send + Sync + 'static,
) -> Result<Carrier, Loss> {
    let acceptor = TlsAcceptor::from(tls::server_config(key, ALPN, admit));
    let mut stream = Box::pin(acceptor.accept(Buffered::new(stream))).await.map_err(classify)?;
    let (peer, binding) = identify(stream.get_mut().1).map_err(classify)?;
    Ok(Carrier { stream: Box::new(stream.into()), peer, binding })
}

fn identify<Side>(connection: &mut ConnectionCommon<Side>) -> io::Result<(PublicKey, [u8; 32])> {
    // The writer bounds what it hands over, and each batch should leave in one system call.
    connection.set_buffer_limit(None);
    let peer = tls::peer_key(connection).ok_or_else(|| io::Error::other("the peer proved no key"))?;
    Ok((peer, tls::channel_binding(connection).map_err(io::Error::other)?))
}
