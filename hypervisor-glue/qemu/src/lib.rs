//! Enclave guests under QEMU, without root.
//!
//! On each host, one supervisor process per cluster owns the QEMUs, their TPMs and their network, and names the cause
//! when a guest stops. [`serve`] starts it and talks to it, as the owner's [`Call`]s ask. None of this is trusted: it
//! stands where the host does.

mod files;
mod offer;
mod serve;
mod snp_firmware;
mod snp_host;
mod spec;
mod state_directory;
mod supervisor;
mod tap;

pub use offer::{Enquiry, Offer};
pub use serve::{Call, GREETING, GREETING_START, serve};
pub use snp_host::{HostCheck, HostFirmware};
pub use spec::{Accelerator, Generation, MAX_NODES, Network, OneJob, Security, Spec, node_name};
pub use supervisor::supervise;

/// The file by which a directory is known to hold guests' state.
pub const STATE_MARK: &str = files::SPEC;
