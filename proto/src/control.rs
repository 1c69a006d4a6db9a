//! What an owner asks of an agent, and the one thing that an agent asks of its owner.

use std::ffi::OsString;

use secmpi_wire::JobId;
use serde::{Deserialize, Serialize};

use crate::distribution::{CopyFiles, CopyOutcome, JoinByDigest};
use crate::fabric::{Endpoint, ListFabrics, OpenFabric};
use crate::plan::{Facts, Plan};
use crate::request::requests;
use crate::status::{Outcome, Status, VolumeStatus};
use crate::stdio::{Bytes, Input, WindowSize};
use crate::vm_host::AdmitHost;

/// Where an agent listens for its owners and for the other agents of its job.
pub const AGENT_PORT: u16 = 7420;
/// What an agent writes before TLS begins on its standard output, since login scripts may have written there first.
pub const BANNER: &[u8] = b"\nsecmpi-agent\n";
/// What a login writes instead, if the agent that it was to lead to has ended.
pub const NO_AGENT: &[u8] = b"\nsecmpi-agent is gone\n";

requests! {
    /// From an owner to an agent. All but the first four need a `Claim` or a `Resume` in the same session.
    Request {
        Attest => Bytes,
        Claim => Facts,
        Resume => Status,
        Leave => (),

        Join => Warnings,
        Run => (),
        Stop => (),
        TakeTurn => Status,
        Finish => Status,
        Erase => (),

        SendInput => (),
        Signal => (),
        Resize => (),
        Follow => (),
        Watch => (),
        GetAgentLog => String,
        Exec => (),

        OpenFiles => (),
        Mount => StoreAccess,
        ServeStore => (),
        Snapshot => VolumeStatus,
        SealAtEnd => (),

        JoinByDigest => Option<Warnings>,
        CopyFiles => CopyOutcome,

        AdmitHost => (),

        ListFabrics => Vec<String>,
        OpenFabric => Endpoint,
    }
}

requests! {
    /// From a node without a network of its own to its owner.
    OwnerRequest {
        Forward => (),
    }
}

/// One step of attestation, which is opaque here.
#[derive(Debug, Serialize, Deserialize)]
pub struct Attest {
    pub job: JobId,
    pub request: Bytes,
}

/// Takes an idle agent for a job. The session becomes a [`Role::Driver`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Claim {
    pub job: JobId,
}

/// Returns to a job.
#[derive(Debug, Serialize, Deserialize)]
pub struct Resume {
    pub job: JobId,
    pub role: Role,
}

/// What a command is willing to do for a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// It will fetch the results and erase the job. Of several such commands, the oldest that the node hears does so.
    Driver,
    /// It only looks.
    Observer,
}

/// The last request of a session. Its reply shows that the agent has read all earlier ones.
#[derive(Debug, Serialize, Deserialize)]
pub struct Leave;

/// Gives the node its plan. The reply comes once the node is linked to the first node.
#[derive(Debug, Serialize, Deserialize)]
pub struct Join(pub Box<Plan>);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Warnings(pub Vec<String>);

/// Starts the program. Only the first node takes this.
#[derive(Debug, Serialize, Deserialize)]
pub struct Run {
    pub program: Program,
    pub terminal: Option<WindowSize>,
    /// The program then runs ahead of its readers, as far as the node has room for its output.
    pub is_detached: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Program {
    Mpirun(Vec<OsString>),
    /// With a command, or reading commands from its input.
    Shell(Option<OsString>),
}

/// Gives the job's processes `SIGTERM` and their grace period. The reply comes at once.
#[derive(Debug, Serialize, Deserialize)]
pub struct Stop;

/// Waits until this command is the job's driver, and keeps it so for as long as the node hears it. The reply also
/// comes if another command erases the job first.
#[derive(Debug, Serialize, Deserialize)]
pub struct TakeTurn;

/// Ends the job's processes and keeps its files. The reply comes when no process is left.
#[derive(Debug, Serialize, Deserialize)]
pub struct Finish {
    /// A failure that the owner has found. It cuts a grace period short.
    pub failure: Option<String>,
    /// The nodes that the owner has proof are gone. Their peers have none, and would wait for them.
    pub gone: Vec<usize>,
}

/// Ends the job and removes all of it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Erase {
    /// For the other commands that watch the job. There is none if the job was given up.
    pub outcome: Option<Outcome>,
}

/// After the reply the owner sends [`Input`], and the stream ends once the node has taken it.
#[derive(Debug, Serialize, Deserialize)]
pub struct SendInput;

/// Sends the program a signal.
#[derive(Debug, Serialize, Deserialize)]
pub struct Signal(pub i32);

/// Sets the size of the program's terminal.
#[derive(Debug, Serialize, Deserialize)]
pub struct Resize(pub WindowSize);

/// After the reply the node sends [`crate::stdio::LogEntry`]. The owner sends `()` for each piece that it has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Follow {
    /// From where the job's driver left off to the program's end. A detached job's output starts at its beginning.
    Unshown,
    /// From the oldest that is kept to the program's end.
    All,
    /// From the oldest that is kept to the newest that there is now.
    SoFar,
}

/// After the reply the node sends its [`Status`], and again at each change.
#[derive(Debug, Serialize, Deserialize)]
pub struct Watch;

/// Asks for what the agent has logged since it was claimed for this job.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetAgentLog;

/// Runs a command beside the job's program. After the reply the owner sends [`ExecInput`], and the node
/// [`crate::stdio::Output`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Exec {
    /// The program comes first.
    pub command: Vec<OsString>,
    pub terminal: Option<WindowSize>,
    /// The owner's `TERM`, which may be another than when the job started.
    pub terminal_type: Option<OsString>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ExecInput {
    Input(Input),
    Signal(i32),
    Resize(WindowSize),
}

/// After the reply the stream leads to the file server in the job's private working directory.
#[derive(Debug, Serialize, Deserialize)]
pub struct OpenFiles;

/// Opens the plan's volume, on the first node before the others.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    /// A node that gets no ticket for the store has the first node serve the volume.
    pub ticket: Option<Bytes>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum StoreAccess {
    /// The node reaches the store itself, or has no need to.
    Direct,
    /// It does so with temporary credentials, and gets the next ones from the owner.
    RenewedByOwner,
    /// The node reaches the store through the owner, for this reason.
    ThroughOwner(String),
}

/// After the reply the node asks the owner for the store's files on this stream.
#[derive(Debug, Serialize, Deserialize)]
pub struct ServeStore {
    /// The reply then waits until no other command serves the store.
    pub only_if_needed: bool,
}

/// Has the first node store all of a finished job's volume.
#[derive(Debug, Serialize, Deserialize)]
pub struct Snapshot;

/// Has the node leave its output and results in a store when the job ends, and then erase the job without its owner.
#[derive(Debug, Serialize, Deserialize)]
pub struct SealAtEnd {
    /// For the store, with its key.
    pub ticket: Bytes,
    /// Which of the node's files are results, if any are.
    pub wanted: Bytes,
}

/// After the reply the stream is joined to the allowed service of this index.
#[derive(Debug, Serialize, Deserialize)]
pub struct Forward(pub usize);
