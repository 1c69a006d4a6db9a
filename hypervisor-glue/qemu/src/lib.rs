//! Enclave guests under QEMU, without root.
//!
//! One supervisor process per cluster owns the QEMUs and their TPMs, is the switch between them, and names the cause
//! when a guest stops. [`Cluster`] starts it and talks to it. None of this is trusted: it stands where the host does.

mod cluster;
mod control;
mod files;
mod spec;
mod supervisor;

pub use cluster::{Cluster, Starting};
pub use control::{Node, State};
pub use spec::{Accelerator, MAX_NODES, Security, Spec, host_has_snp};
pub use supervisor::supervise;
