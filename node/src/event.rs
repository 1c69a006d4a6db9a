//! What goes into a node's state machine, and what comes out.

use secmpi_proto::control::Role;
use secmpi_proto::liveness::{Liveness, Loss};
use secmpi_proto::peer::Notice;
use secmpi_proto::plan::Times;
use secmpi_proto::status::{Outcome, SocketUser, VolumeStatus};

use crate::commands::CommandId;
use crate::ledger::RankEvent;

/// A node's place in its job.
#[derive(Clone, Debug)]
pub struct Membership {
    /// This node's index in `names`. The first node runs the program.
    pub node: usize,
    pub names: Vec<String>,
    pub times: Times,
    /// The program is one mpirun, so the job cannot go on after a rank's fault.
    pub is_mpirun: bool,
}

#[derive(Clone, Debug)]
pub enum Event {
    // From the owner's commands.
    /// A command has claimed the job or returned to it. Its session is up.
    CommandArrived(CommandId, Role),
    CommandLiveness(CommandId, Liveness),
    /// The command has begun to fetch files, so the job is kept for it even while it is silent.
    CommandFetches(CommandId),
    /// The command wants to stay the driver, now or as soon as it is.
    TakeTurn(CommandId),
    Stop,
    /// With a failure that the owner has found.
    Finish(Option<String>),
    Erase(Option<Outcome>),
    /// The platform is ready to seal the job's results, and will begin when [`crate::Job::must_seal`].
    WillSeal,

    // From the job's other nodes.
    Peer(Notice),
    /// This node has accepted [`Notice::Start`].
    PeerCommitted(usize),
    /// This node has sent [`Notice::Sealed`].
    PeerSealed(usize),
    /// A session or a rank has begun to wait for this node, or has ceased to.
    PeerSilence {
        node: usize,
        is_silent: bool,
    },
    PeerLost {
        node: usize,
        loss: Loss,
    },

    // From the platform.
    /// The node is ready to take files and to start processes.
    Prepared,
    ProgramStarted,
    /// A signal counts as 128 plus its number.
    ProgramExited(u8),
    /// Every process that shared the program's output has closed it.
    OutputClosed,
    Rank(RankEvent),
    /// A rank has reported that a link failed, in these words.
    RankFault(String),
    /// One of MPI's launchers has had `SIGTERM` from elsewhere, such as from a scheduler.
    LauncherTerminated,
    /// No process is left, after [`Action::Terminate`].
    AllExited,
    /// No process is left, after [`Action::KillAll`].
    AllKilled,
    /// The job's output and results are safe in their store, or why they are not.
    Sealed(Result<(), String>),
    /// The job cannot go on, for this reason.
    Failed(String),
    Observed(Observation),

    /// The time that [`crate::Job::deadline`] named has come.
    Timeout,
}

/// Something that the owner is to hear of, and that changes nothing in the job's course.
#[derive(Clone, Debug)]
pub enum Observation {
    /// A process works in the private directory, so results may be there.
    UsesPrivateDirectory,
    /// The job tried to reach this `HOST:PORT`, which is outside it.
    Blocked(String),
    /// A rank has made an Internet socket.
    Socket(SocketUser),
    /// Why this node cannot have its neighbour attested, or `None` if it can.
    Unattested(Option<String>),
    Volume(VolumeStatus),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send this over every link. The first node has one to each other node, and those have one to the first.
    Notify(Notice),
    /// Answer with [`Event::ProgramStarted`] or [`Event::Failed`].
    StartProgram,
    /// Ask the job's processes to end, and answer with [`Event::AllExited`] when they have.
    Terminate {
        /// They have just had `SIGTERM`. A second one could interrupt the checkpoint that the first began.
        is_signalled: bool,
    },
    /// Answer with [`Event::AllKilled`]. The job's files stay.
    KillAll,
    /// Remove all of the job. No action follows this one.
    Erase,
}
