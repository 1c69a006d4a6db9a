//! The owner's commands that are with a job, and which of them drives it.
//!
//! The driver is the command that will fetch the results. It is the oldest willing command that the node hears, so a
//! newcomer never displaces one that is well, and a `secmpi run` gets its job back after an outage. The exception is a
//! command that has begun to fetch the results: it stays the driver for as long as the node hears it.

use std::time::Duration;

use secmpi_proto::control::Role;
use secmpi_proto::liveness::Liveness;

/// Names one session of the owner's on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommandId(pub u64);

#[derive(Debug)]
struct Command {
    id: CommandId,
    role: Role,
    is_up: bool,
    is_fetching: bool,
    wants_turn: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Commands {
    /// Oldest first. A command whose session is lost is removed.
    all: Vec<Command>,
    /// The command that has taken its turn to fetch the results.
    turn: Option<CommandId>,
    /// When the node last had a driver.
    last_driven: Duration,
}

impl Commands {
    pub fn add(&mut self, id: CommandId, role: Role) {
        self.all.push(Command { id, role, is_up: true, is_fetching: false, wants_turn: false });
    }

    pub fn set_liveness(&mut self, now: Duration, id: CommandId, liveness: &Liveness) {
        if self.driver().is_some() {
            self.last_driven = now;
        }
        match liveness {
            Liveness::Lost(_) => self.all.retain(|command| command.id != id),
            _ => self.update(id, |command| command.is_up = *liveness == Liveness::Up),
        }
        if self.turn == Some(id) && *liveness != Liveness::Up {
            self.turn = None;
        }
        self.grant_turn();
    }

    pub fn note_fetch(&mut self, id: CommandId) {
        self.update(id, |command| command.is_fetching = true);
    }

    pub fn ask_for_turn(&mut self, id: CommandId) {
        self.update(id, |command| command.wants_turn = true);
        self.grant_turn();
    }

    fn update(&mut self, id: CommandId, change: impl FnOnce(&mut Command)) {
        if let Some(command) = self.all.iter_mut().find(|command| command.id == id) {
            change(command);
        }
    }

    fn grant_turn(&mut self) {
        let Some(driver) = self.driver() else { return };
        if self.all.iter().any(|command| command.id == driver && command.wants_turn) {
            self.turn = Some(driver);
            self.note_fetch(driver);
        }
    }

    pub fn driver(&self) -> Option<CommandId> {
        let oldest_up = self.all.iter().find(|command| command.role == Role::Driver && command.is_up);
        self.turn.or(oldest_up.map(|command| command.id))
    }

    /// Whether a command that could drive the job is up, or is still waited for.
    pub fn may_have_driver(&self) -> bool {
        self.all.iter().any(|command| command.role == Role::Driver)
    }

    pub fn last_driven(&self) -> Duration {
        self.last_driven
    }

    /// Whether erasing the job now could take it from under a command. A fetch survives an outage like all else.
    pub fn are_using_the_job(&self) -> bool {
        self.all.iter().any(|command| command.is_up || command.is_fetching)
    }
}
