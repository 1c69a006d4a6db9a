//! Arm clusters: Kitten VMs under Hafnium, emulated on this host. Their jobs are like any other.

pub(crate) mod cc;
mod cluster;
mod earlier;
mod installed;
mod listing;
mod login;
mod up;

pub(crate) use cluster::ArmCluster;
pub(crate) use up::{UpOptions, up};
