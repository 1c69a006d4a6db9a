//! Why a peer is gone, in words for the user.

use secmpi_wire::record::RecordError;
use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("the peer has closed its interface")]
    Closed,
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error("the stream ended without its closing record: the peer was killed, or the connection was cut")]
    Truncated,
    #[error("the peer's machine stopped answering; check that host and the network between the two")]
    Silent,
    /// Someone answered, but not the peer that was meant. The text has what happened at each address.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unreachable(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub cause: Cause,
    pub(crate) own: String,
    pub(crate) peer: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cause, own, peer } = self;
        match cause {
            Cause::Record(RecordError::BadTag) | Cause::Refused(_) => {
                write!(f, "authentication failed between {own} and {peer}: {cause}")
            }
            Cause::Unreachable(_) => write!(f, "{own} cannot reach {peer}: {cause}"),
            Cause::Closed | Cause::Truncated | Cause::Record(_) | Cause::Silent => {
                write!(f, "{own} lost its link to {peer}: {cause}")
            }
        }
    }
}
