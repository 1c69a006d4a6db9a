//! What an owner asks of the *gateway*: the process that its one login starts on a cluster's login node.
//!
//! The gateway is not trusted. It learns the options for Slurm and the owner's public key, and carries ciphertext.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use secmpi_wire::PublicKey;
use serde::{Deserialize, Serialize};

use crate::request::requests;

/// How the name of a submission's directory begins. The gateway removes no other directory.
pub const DIRECTORY_PREFIX: &str = "secmpi-job-";

requests! {
    /// From an owner to its gateway.
    GatewayRequest {
        Describe => LoginNode,
        Submit => Submitted,
        Inspect => TaskState,
        Remove => (),
        Connect => (),
        RelayByStep => (),
        OpenStore => (),
        PutVmFile => (),
    }
}

/// One job of a submission to Slurm: the only one, or one task of an array.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    /// The submission's directory in the cluster's storage. Slurm has it as the job's working directory, and that is
    /// how the job is found in the queue: unlike an ID, it is known before `sbatch` answers, and is never used again.
    pub submission: PathBuf,
    pub array_index: Option<u32>,
}

impl Task {
    pub fn directory(&self) -> PathBuf {
        self.submission.join(self.array_index.map_or_else(|| "job".into(), |index| index.to_string()))
    }

    /// What the batch script, its agents and Slurm print.
    pub fn log(&self) -> PathBuf {
        self.directory().join("log")
    }

    /// The directory that the batch script makes when it first runs.
    pub fn start_mark(&self) -> PathBuf {
        self.directory().join("started")
    }

    /// The directory that the batch script makes if it runs again.
    pub fn restart_mark(&self) -> PathBuf {
        self.directory().join("restarted")
    }

    /// The store into which the nodes seal the job's output and results.
    pub fn results(&self) -> PathBuf {
        self.directory().join("results")
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Describe;

#[derive(Debug, Serialize, Deserialize)]
pub struct LoginNode {
    pub home: PathBuf,
}

/// Makes the tasks' directories, and submits a batch script that starts an agent on each node.
#[derive(Debug, Serialize, Deserialize)]
pub struct Submit {
    pub submission: PathBuf,
    /// It is empty unless `options` ask for an array.
    pub array_indices: Vec<u32>,
    /// The user's, for `sbatch`.
    pub options: Vec<String>,
    pub owner: PublicKey,
    /// For how many seconds the agents wait for their owner.
    pub patience: u32,
    /// The agents' `--ports`.
    pub ports: Option<String>,
    /// Each node gets a [VM host](crate::vm_host) in place of an agent.
    pub has_vms: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Submitted {
    pub slurm_job: String,
    /// What `sbatch` has printed on standard error.
    pub warnings: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Inspect {
    pub task: Task,
    /// An answer of `squeue` that is no older will do, unless it says that the allocation is over.
    pub max_age: Duration,
    pub wants_log: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskState {
    /// There is none once Slurm has forgotten the job.
    pub queued: Option<QueueEntry>,
    /// Slurm has put the job back into the queue after it had started.
    pub was_requeued: bool,
    /// No agent of this task runs, and none ever will.
    pub is_over: bool,
    pub log: String,
}

/// As `squeue` prints them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueEntry {
    pub id: String,
    pub state: String,
    pub reason: String,
    pub start: String,
}

/// Cancels the task unless it has ended, and removes its directory. This may be repeated.
#[derive(Debug, Serialize, Deserialize)]
pub struct Remove {
    pub task: Task,
    /// Its agents are ending, so it gets a moment to complete. Slurm's accounts then do not call it cancelled.
    pub is_ending: bool,
}

/// After the reply the stream is a TCP connection to this address.
#[derive(Debug, Serialize, Deserialize)]
pub struct Connect(pub SocketAddr);

/// After the reply the stream is that of a login to an agent, by a step within its allocation.
#[derive(Debug, Serialize, Deserialize)]
pub struct RelayByStep {
    pub slurm_job: String,
    pub host: String,
    pub target: RelayTarget,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum RelayTarget {
    /// The agent or VM host that has this key.
    Process(PublicKey),
    /// The agent in the VM whose port this is.
    Vm(SocketAddr),
}

/// After the reply the stream leads to the files of the store in this directory.
#[derive(Debug, Serialize, Deserialize)]
pub struct OpenStore {
    /// It is absolute, or begins with `~`.
    pub path: PathBuf,
    /// The directory is made first, and must be empty.
    pub is_new: bool,
}

/// The directory with the files from which the nodes of a submission start their VMs. None of them is secret.
pub fn vm_files(submission: &Path) -> PathBuf {
    submission.join("vm")
}

/// Adds a file to [`vm_files`]. After the reply the owner sends its contents, and a second reply says whether they
/// were stored.
#[derive(Debug, Serialize, Deserialize)]
pub struct PutVmFile {
    pub submission: PathBuf,
    pub name: String,
    pub size: u64,
}
