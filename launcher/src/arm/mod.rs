//! Arm clusters: Kitten VMs under Hafnium, emulated on this host. Their jobs are like any other.

pub(crate) mod cc;
mod cluster;
mod login;
mod up;

pub(crate) use cluster::Cluster;
pub(crate) use up::{UpOptions, up};

/// Where `make arm` puts what it builds.
const FILES: &str = "lib/secmpi/arm";
const NOT_BUILT: &str = "this installation has no Arm support; `make arm` builds it";
