//! One node's view of its job.

use serde::{Deserialize, Serialize};

/// A job only moves down this list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub phase: Phase,
    pub was_started: bool,
    pub was_stopped: bool,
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
    /// The first few places outside the job that it tried to reach, each as `HOST:PORT`.
    pub blocked: Vec<String>,
    /// Some process was started in the private working directory, so results may be there.
    pub uses_private_directory: bool,
    /// The program is held up, since its output has filled the node's memory for it.
    pub waits_for_reader: bool,
    pub has_open_input: bool,
    pub volume: VolumeStatus,
    /// The node reaches the volume's store through its owner, who is away.
    pub waits_for_store: bool,
}

impl Status {
    pub fn advance(&mut self, phase: Phase) {
        self.was_started |= phase == Phase::Running && self.phase < phase;
        self.phase = self.phase.max(phase);
    }

    /// Begins the grace period, unless the program has ended.
    pub fn stop(&mut self) {
        match self.phase {
            Phase::Claimed | Phase::Joined => self.end(Some("the job was stopped before it started".into())),
            Phase::Running => (self.phase, self.was_stopped) = (Phase::Stopping, true),
            _ => {}
        }
    }

    /// Has the job's processes ended, though not within their grace period. Only the first failure counts, and none
    /// once the job has ended.
    pub fn end(&mut self, failure: Option<String>) {
        if self.phase < Phase::Ending {
            self.failure = self.failure.take().or(failure);
        }
        match self.phase {
            Phase::Stopping => {}
            // Nothing has begun that would have to be ended.
            Phase::Claimed => self.advance(Phase::Over),
            _ => self.advance(Phase::Ending),
        }
    }
}

/// Of the node that serves a volume.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VolumeStatus {
    /// The last that the job has written.
    pub snapshot: Option<[u8; 32]>,
    /// Why the store takes nothing at present.
    pub trouble: Option<String>,
    /// The first read or write of the job's that failed for the store's sake, or was lost.
    pub fault: Option<String>,
}

/// The processes that launchers started on a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranks {
    pub started: u64,
    pub with_sectcp: u64,
    /// Seen to exit with status 0.
    pub ended_well: u64,
    /// Seen to exit with any status, rather than by a signal.
    pub exited: u64,
    /// Not seen to end, and their launcher was not seen to end in order either.
    pub lost: u64,
}

/// The bytes that a node sent.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub sectcp: u64,
    pub private_network: u64,
    /// The part of the private network's that is the program's own data, and not its launcher's.
    pub slow_path: u64,
}
