//! Whether a peer is there. Sessions, nodes and the owner's commands all use these types, with one meaning.
//!
//! Anybody on the network can reset a connection, refuse one, or answer in a peer's place. None of that is evidence
//! about the peer, so all of it only makes the peer [`Liveness::Silent`].

use std::time::Duration;

/// How often each end of a session tells the other that it is there.
pub const HEARTBEAT: Duration = Duration::from_secs(2);
/// After this long without a word, a peer counts as silent even though its connection is open.
pub const SILENCE: Duration = Duration::from_secs(10);
/// A shorter patience would be used up between two heartbeats.
const LEAST_PATIENCE: Duration = Duration::from_secs(6);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Liveness {
    Up,
    /// The peer has not been heard lately, or its connection broke. It is waited for.
    Silent,
    /// The peer is no longer waited for. This never changes again.
    Lost(Loss),
}

/// Why a peer is out of reach. The text is for the user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Loss {
    /// Nothing is known about the peer. It may be well, and hold results.
    #[error("{0}")]
    Unreachable(String),
    /// One end closed the session on purpose. The peer may be well, and hold results.
    #[error("{0}")]
    Closed(String),
    /// Authenticated evidence shows that the peer holds nothing of the job any more. The login that leads to its node
    /// found no agent, or its VM's supervisor saw that stop, or the peer signed that it has erased the job.
    #[error("{0}")]
    Gone(String),
    /// The node's agent has ended, or its Slurm allocation has. It may have sealed its results first.
    #[error("{0}")]
    Exited(String),
    /// The peer may hold results, but nothing that it sends is accepted.
    #[error("{0}")]
    Untrusted(String),
}

impl Loss {
    /// Whether the node may still have the job's results, so that the owner must keep the job's record.
    pub fn may_hold_results(&self) -> bool {
        !matches!(self, Self::Gone(_))
    }

    /// Whether this loss alone fails a job. A node that only the owner cannot reach may be working well.
    pub fn fails_the_job(&self) -> bool {
        matches!(self, Self::Gone(_) | Self::Untrusted(_))
    }

    /// The failure of a job that has lost the node `name` in this way.
    pub fn describe(&self, name: &str) -> String {
        match self {
            Self::Untrusted(why) if why.starts_with(name) => why.clone(),
            _ => format!("lost {name}: {self}"),
        }
    }
}

/// Decides one peer's [`Liveness`] from what a session observes.
///
/// It counts heartbeats rather than time, so that a pause of this process is not blamed on the peer.
#[derive(Clone, Debug)]
pub struct FailureDetector {
    liveness: Liveness,
    patience: Duration,
    missed_heartbeats: u32,
}

impl FailureDetector {
    /// `patience` is the number of seconds for which a silent peer is waited for.
    pub fn new(patience: u32) -> Self {
        let patience = Duration::from_secs(patience.into()).max(LEAST_PATIENCE);
        Self { liveness: Liveness::Silent, patience, missed_heartbeats: 0 }
    }

    pub fn liveness(&self) -> &Liveness {
        &self.liveness
    }

    /// An authenticated message has arrived.
    pub fn heard(&mut self) {
        self.missed_heartbeats = 0;
        self.set(Liveness::Up);
    }

    /// The connection was closed or reset.
    pub fn disconnected(&mut self) {
        self.set(Liveness::Silent);
    }

    /// An attempt to connect again has failed. Only proof that the peer is gone ends the wait.
    pub fn failed_to_connect(&mut self, loss: Loss) {
        if matches!(loss, Loss::Gone(_) | Loss::Exited(_)) {
            self.give_up(loss);
        }
    }

    /// One [`HEARTBEAT`] has passed.
    pub fn tick(&mut self) {
        self.missed_heartbeats += 1;
        let silence = HEARTBEAT * self.missed_heartbeats;
        if silence > self.patience {
            self.give_up(Loss::Unreachable(format!("no answer for {} s", self.patience.as_secs())));
        } else if silence >= SILENCE {
            self.set(Liveness::Silent);
        }
    }

    /// Stops waiting for the peer. The first reason given stays.
    pub fn give_up(&mut self, loss: Loss) {
        self.set(Liveness::Lost(loss));
    }

    fn set(&mut self, liveness: Liveness) {
        if !matches!(self.liveness, Liveness::Lost(_)) {
            self.liveness = liveness;
        }
    }
}
