//! What the owner and an agent say to each other, inside TLS.

use secmpi_attest::{Request, Response};
use secmpi_wire::{JobId, PublicKey, SignedRoster, Suite};
use serde::{Deserialize, Serialize};

/// The stream port on which an agent waits for its owner. Links use the ports above it.
pub(crate) const CONTROL_PORT: u8 = 0;
/// Changes whenever a message does.
pub(crate) const ALPN: &[u8] = b"secmpi-kitten/1";
pub(crate) const MAX_MESSAGE: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Attest {
        job: JobId,
        request: Request,
    },
    Start {
        roster: SignedRoster,
        signer: PublicKey,
        assignment: Assignment,
    },
    /// Each rank's [`Report::Exchange`], in the ranks' order.
    Exchanged(Vec<Vec<u8>>),
    Stop,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    Evidence(Response),
    Output(Output, Vec<u8>),
    Exchange(Vec<u8>),
    /// The job must end. The text is a whole sentence.
    Fault(String),
    Exit {
        status: u8,
        sealed: u64,
        opened: u64,
    },
    Stopped,
}

/// What every rank of a job is told, once all have been admitted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Assignment {
    /// Each rank's `secmpi_stream::Address`, in the roster's order. It only steers frames, and is not trusted.
    pub addresses: Vec<[u8; 4]>,
    pub suite: Suite,
    /// The program's name comes first.
    pub arguments: Vec<Vec<u8>>,
    /// Each is `NAME=value`.
    pub environment: Vec<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Output {
    Standard,
    Error,
}
