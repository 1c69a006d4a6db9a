//! One node's view of its job, and what the views of all nodes add up to.

use serde::{Deserialize, Serialize};

/// The state of a job, as far as an owner needs to know it. A job only moves down this list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    #[default]
    Claimed,
    /// The node has the plan, and takes staged files.
    Joined,
    /// From here on the job outlives its owner's session.
    Running,
    /// The program has had `SIGTERM`, and its grace period runs.
    Stopping,
    /// Its processes are being killed.
    Ending,
    /// No process is left. Files and output wait for the owner.
    Over,
    Erased,
}

/// Which of the owner's commands will fetch the results, as seen by the command that gets the status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DrivenBy {
    #[default]
    Nobody,
    You,
    Another,
}

/// How far a node is with leaving its output and results in the cluster's storage.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sealing {
    /// The node keeps them for its owner.
    #[default]
    NotWanted,
    Pending,
    Done,
    /// For this reason. The node keeps them for its owner instead.
    Failed(String),
}

/// Sealed results hold it under these names, and may lack the fields of later versions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub phase: Phase,
    pub driven_by: DrivenBy,
    pub was_started: bool,
    pub was_stopped: bool,
    /// Processes still ran when the grace period ended, and were killed.
    pub outlasted_grace: bool,
    /// How long the program has run, or did run.
    pub seconds_running: u64,
    /// On the first node, the exit status of a program that ended by itself. A signal counts as 128 plus its number.
    pub exit: Option<u8>,
    /// What ranks reported about their links. Each ends that run of mpirun.
    pub faults: Vec<String>,
    /// How many there were; `faults` holds the first and the last few.
    pub fault_count: usize,
    /// Why the job could not go on.
    pub failure: Option<String>,
    /// The sandbox died, and took the job's files with it. That can happen after the job's end too.
    pub has_lost_files: bool,
    /// The nodes that this one is waiting for.
    pub silent: Vec<usize>,
    /// Why this node could not carry its neighbour's evidence to the attestation service, when it last tried.
    pub unattested: Option<String>,
    pub ranks: Ranks,
    pub traffic: Traffic,
    /// What has made Internet sockets in this node's ranks.
    pub socket_user: Option<SocketUser>,
    /// How many commands `secmpi exec` has run on this node.
    pub exec_commands: u64,
    /// The first few places outside the job that it tried to reach, each as `HOST:PORT`.
    pub blocked: Vec<String>,
    /// Some process was started in the private working directory, so results may be there.
    pub uses_private_directory: bool,
    /// The program is held up, since its output has filled the node's memory for it.
    pub waits_for_reader: bool,
    pub has_open_input: bool,
    pub volume: VolumeStatus,
    pub seconds_since_snapshot: Option<u64>,
    /// The node reaches the volume's store through its owner, who is away.
    pub waits_for_store: bool,
    pub sealing: Sealing,
    /// Once the job is erased, what the command that fetched its results found.
    pub outcome: Option<Outcome>,
}

/// Of the node that serves a volume.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VolumeStatus {
    /// The last that the job has written.
    pub snapshot: Option<[u8; 32]>,
    /// What is wrong at present, and may pass: the store fails, the lock is lost, or a snapshot is late.
    pub trouble: Option<String>,
    /// The first read or write of the job's that failed for the store's sake, or was lost.
    pub fault: Option<String>,
}

/// The processes that launchers started on a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranks {
    /// How many ranks were meant to start on all nodes together, in those worlds whose rank 0 is on this node.
    pub launched: u64,
    pub started: u64,
    pub running: u64,
    pub with_sectcp: u64,
    /// Seen to exit with status 0.
    pub ended_well: u64,
    /// Seen to exit with any status, rather than by a signal.
    pub exited: u64,
    /// Not seen to end, and their launcher was not seen to end in order either.
    pub lost: u64,
}

/// What makes a rank's Internet sockets. Where ranks differ, the greatest is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SocketUser {
    /// The process has loaded no MPI.
    Program,
    Mpi,
    /// An MPI that is derived from MPICH, and has loaded libfabric.
    Libfabric,
}

/// The bytes that a node sent.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub sectcp: u64,
    pub private_network: u64,
    /// The part of the private network's that is the program's own data, and not its launcher's.
    pub slow_path: u64,
}

/// How a job ended. Receipts and job records hold it under these names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub exit_status: u8,
    /// Why the job was ended, if not by its program.
    pub failure: Option<String>,
    /// What ranks reported about their links.
    pub faults: Vec<String>,
    /// By sectcp.
    pub bytes_encrypted: u64,
    /// On the job's private network.
    #[serde(default)]
    pub bytes_private: u64,
    /// How many commands `secmpi exec` ran in the job.
    #[serde(default)]
    pub exec_commands: u64,
    /// The program was killed at the end of its grace period, so a file that it was writing may be incomplete.
    #[serde(default)]
    pub outlasted_grace: bool,
    /// By the owner's clock.
    pub ended: String,
}

/// The exit status that stands for a signal.
pub const fn status_of_signal(signal: i32) -> u8 {
    128 + signal as u8
}
