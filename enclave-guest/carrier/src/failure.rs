//! Why a carrier cannot go on. Each failure ends the job.

use secmpi_fabric::layout::Violation;
use secmpi_proto::fabric::Report;

#[derive(Debug)]
pub enum Failure {
    /// Datagrams to or from this node may be lost.
    Link {
        node: usize,
        why: String,
    },
    Own(anyhow::Error),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Own(error)
    }
}

impl From<Violation> for Failure {
    fn from(violation: Violation) -> Self {
        Self::Own(anyhow::anyhow!("a rank has overwritten its rings, in which {violation}"))
    }
}

impl From<Failure> for Report {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Link { node, why } => Self::LinkFailed { node, why },
            Failure::Own(error) => Self::Failed(format!("{error:#}")),
        }
    }
}
