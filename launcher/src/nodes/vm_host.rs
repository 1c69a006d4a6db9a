//! The process that has started a VM on a node of a submitted job.

use std::fmt;
use std::net::SocketAddr;

use super::link::Link;

pub(crate) struct VmHost {
    /// It takes the requests of [`secmpi_proto::vm_host::VmHostRequest`].
    pub session: Link,
    /// Where the agent in its VM listens.
    pub agent: SocketAddr,
}

impl fmt::Debug for VmHost {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the host of the VM at {}", self.agent)
    }
}
