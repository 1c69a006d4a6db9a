//! What is asked of the *VM host*: the process that stands in for the agent on a compute node, when a submitted job
//! runs in VMs.
//!
//! The VM host is not trusted. It starts the node's VM as the owner tells it to. From then on it does for that VM what
//! a VM cannot do for itself: it reads and writes ciphertext in the cluster's storage, and hears Slurm's `SIGTERM`. It
//! only ever answers the VM, which takes no request from it.

use std::net::SocketAddr;
use std::path::PathBuf;

use secmpi_wire::PublicKey;
use serde::{Deserialize, Serialize};

use crate::request::requests;

/// A VM waits for its host on the last port of its block, which lies this far above its agent's.
pub const LINK_PORT_OFFSET: u16 = 256;
/// Where the program that runs VMs lies in an installation.
pub const HELPER: &str = "libexec/secmpi/secmpi-qemu";
/// The name of its copy among a submission's [`crate::gateway::vm_files`].
pub const SENT_HELPER: &str = "secmpi-qemu";

requests! {
    /// From an owner to a VM host.
    VmHostRequest {
        GetResources => Resources,
        OpenHelper => (),
        AttendVm => (),
    }
}

requests! {
    /// From a VM's agent to its host.
    GuestRequest {
        OpenResultStore => (),
        OpenVolumeStore => (),
        AwaitStop => (),
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetResources;

/// What Slurm has allocated on one node.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Resources {
    pub cpus: u32,
    /// There is none if Slurm has not stated an amount.
    pub memory_mib: Option<u64>,
}

/// After the reply the stream leads to `secmpi-qemu serve`, which has already sent its greeting.
#[derive(Debug, Serialize, Deserialize)]
pub struct OpenHelper;

/// Has the host connect to its VM, and answer it until it stops. The reply comes once the two are connected, and the
/// host needs its owner no longer.
#[derive(Debug, Serialize, Deserialize)]
pub struct AttendVm {
    /// Where the VM's agent listens.
    pub agent: SocketAddr,
    pub key: PublicKey,
    /// The store into which the VM will seal its results.
    pub results: PathBuf,
    /// The store of the job's volume, if the VM is to reach that through its host. It is absolute, or begins with `~`.
    pub volume: Option<PathBuf>,
}

/// From an owner to the agent of a VM that was started for this one job. The agent lets the VM host that has this key
/// connect, and ends the VM once the job is erased. The reply comes when it listens.
#[derive(Debug, Serialize, Deserialize)]
pub struct AdmitHost {
    pub key: PublicKey,
    /// The host, and not the owner, leads to the store of the job's volume.
    pub serves_volume: bool,
}

/// After the reply the stream leads to the files of [`AttendVm::results`].
#[derive(Debug, Serialize, Deserialize)]
pub struct OpenResultStore;

/// After the reply the stream leads to the files of [`AttendVm::volume`].
#[derive(Debug, Serialize, Deserialize)]
pub struct OpenVolumeStore;

/// The reply comes when Slurm has sent `SIGTERM`.
#[derive(Debug, Serialize, Deserialize)]
pub struct AwaitStop;
