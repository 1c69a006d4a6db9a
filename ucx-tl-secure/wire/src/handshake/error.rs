//! Why a handshake failed.

use crate::{KeyMemoryError, Suite};

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("the other end does not speak sectcp")]
    NotSectcp,
    #[error("the other end did not prove the key that the job's roster lists")]
    WrongKey,
    #[error("the TLS handshake failed: {0}")]
    Tls(rustls::Error),
    #[error("the other end belongs to another job")]
    OtherJob,
    #[error("the connection was steered to another rank than the one meant")]
    OtherInterface,
    #[error("the two ranks already have a connection")]
    Duplicate,
    #[error("this node's key is not in the job's roster")]
    NotInRoster,
    #[error("this processor computes {0} wrongly; under QEMU 7 use `-cpu max,-vaes`, or choose another suite")]
    SelfTest(Suite),
    #[error(transparent)]
    KeyMemory(#[from] KeyMemoryError),
}

impl From<rustls::Error> for HandshakeError {
    fn from(error: rustls::Error) -> Self {
        if matches!(error, rustls::Error::InvalidCertificate(_)) { Self::WrongKey } else { Self::Tls(error) }
    }
}
