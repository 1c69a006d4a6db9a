//! The states of a job on a node.
//!
//! ```text
//! Claimed ─► Preparing ─► Joined ─► Committing ─► Running ─► Draining ─► Reaping ─► Killing ─► Over ─► Erased
//!                                                    └─────► Signalled ─► InGrace ────┘
//! ```
//!
//! A failure leads from any state to `Killing`, or straight to `Over` before there can be a process. Only the first
//! node passes through `Committing` and `Draining`. Every time is measured from the job's claim.

use std::collections::BTreeSet;
use std::time::Duration;

use secmpi_proto::status::Phase;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// An owner has taken the node, which knows nothing of the job but its ID.
    Claimed,
    /// The platform makes room for the job.
    Preparing,
    Joined,
    /// The program starts once every other node has promised to keep the job.
    Committing {
        awaited: BTreeSet<usize>,
    },
    Running,
    /// The program has exited, and processes that share its output get a moment to finish writing.
    Draining {
        not_before: Duration,
        until: Duration,
    },
    /// The job is to stop. A scheduler may be sending `SIGTERM` to each process, which this waits for.
    Signalled {
        until: Duration,
        grace_ends: Duration,
    },
    /// The processes have had `SIGTERM`, and may save their work.
    InGrace {
        until: Duration,
    },
    /// The launchers get a moment to see their ranks end.
    Reaping {
        until: Duration,
    },
    Killing,
    /// No process is left. Files and output wait for the owner.
    Over {
        since: Duration,
    },
    Erased,
}

impl State {
    pub fn phase(&self) -> Phase {
        match self {
            Self::Claimed | Self::Preparing => Phase::Claimed,
            Self::Joined => Phase::Joined,
            Self::Committing { .. } | Self::Running | Self::Draining { .. } => Phase::Running,
            Self::Signalled { .. } | Self::InGrace { .. } => Phase::Stopping,
            Self::Reaping { .. } | Self::Killing => Phase::Ending,
            Self::Over { .. } => Phase::Over,
            Self::Erased => Phase::Erased,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Claimed => "claimed",
            Self::Preparing => "preparing",
            Self::Joined => "joined",
            Self::Committing { .. } => "committing",
            Self::Running => "running",
            Self::Draining { .. } => "draining",
            Self::Signalled { .. } => "signalled",
            Self::InGrace { .. } => "in grace",
            Self::Reaping { .. } => "reaping",
            Self::Killing => "killing",
            Self::Over { .. } => "over",
            Self::Erased => "erased",
        }
    }
}
