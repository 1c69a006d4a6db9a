//! Which ranks began on this node, and how each ended. A launcher's exit status alone does not tell: Open MPI 5 exits
//! with 0 when it loses a daemon.

use std::collections::{HashMap, HashSet};

use secmpi_proto::status::Ranks;

/// A process's ID within the job.
pub type Pid = i32;

/// A rank's place in `MPI_COMM_WORLD`.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub rank: u64,
    pub size: u64,
}

/// A daemon is the process that starts a node's ranks and waits for them. On the first node that is mpirun itself.
#[derive(Clone, Copy, Debug)]
pub enum RankEvent {
    DaemonStarted(Pid),
    /// There is no `place` if the launcher does not tell its ranks how many they are.
    RankStarted {
        daemon: Pid,
        rank: Pid,
        place: Option<Place>,
    },
    RankLoadedSectcp,
    /// `exit` is `None` if a signal ended the child. A daemon has other children than ranks too.
    ChildEnded {
        daemon: Pid,
        child: Pid,
        exit: Option<u8>,
    },
    /// The daemon ends in order, having told its launcher of whatever it left unfinished.
    DaemonExits(Pid),
    /// The daemon's process has ended, in order or not.
    DaemonGone(Pid),
}

#[derive(Default)]
pub(crate) struct Ledger {
    daemons: HashMap<Pid, Daemon>,
    counts: Ranks,
}

#[derive(Default)]
struct Daemon {
    running: HashSet<Pid>,
    has_started_any: bool,
}

impl Ledger {
    /// Returns how many ranks this event shows to be lost.
    pub fn record(&mut self, event: RankEvent, is_first_node: bool) -> u64 {
        let lost_before = self.counts.lost;
        match event {
            RankEvent::DaemonStarted(daemon) => _ = self.daemons.entry(daemon).or_default(),
            RankEvent::RankStarted { daemon, rank, place } => self.rank_started(daemon, rank, place),
            RankEvent::RankLoadedSectcp => self.counts.with_sectcp += 1,
            RankEvent::ChildEnded { daemon, child, exit } => self.child_ended(daemon, child, exit),
            RankEvent::DaemonExits(daemon) => _ = self.daemons.remove(&daemon),
            RankEvent::DaemonGone(daemon) => self.daemon_gone(daemon, is_first_node),
        }
        self.counts.lost - lost_before
    }

    fn rank_started(&mut self, daemon: Pid, rank: Pid, place: Option<Place>) {
        let daemon = self.daemons.entry(daemon).or_default();
        daemon.has_started_any = true;
        // A search of `PATH` reports the same process once for each directory.
        let is_new = daemon.running.insert(rank);
        if !is_new {
            return;
        }
        self.counts.started += 1;
        // Rank 0 answers for its whole world, so that the sum over all nodes counts each world once.
        self.counts.launched += match place {
            Some(Place { rank: 0, size }) => size,
            Some(_) => 0,
            None => 1,
        };
    }

    fn child_ended(&mut self, daemon: Pid, child: Pid, exit: Option<u8>) {
        let was_rank = self.daemons.get_mut(&daemon).is_some_and(|daemon| daemon.running.remove(&child));
        if was_rank {
            self.counts.exited += u64::from(exit.is_some());
            self.counts.ended_well += u64::from(exit == Some(0));
        }
    }

    fn daemon_gone(&mut self, daemon: Pid, is_first_node: bool) {
        let Some(daemon) = self.daemons.remove(&daemon) else { return };
        // It may have been about to start a rank. On the first node its own exit status would show that.
        let died_before_starting = !daemon.has_started_any && !is_first_node;
        self.counts.lost += if died_before_starting { 1 } else { daemon.running.len() as u64 };
    }

    /// Counts the ranks that still run as lost, since nobody will see them end.
    pub fn close(&mut self) {
        self.counts.lost += self.running();
        self.daemons.clear();
    }

    pub fn running(&self) -> u64 {
        self.daemons.values().map(|daemon| daemon.running.len() as u64).sum()
    }

    pub fn counts(&self) -> Ranks {
        Ranks { running: self.running(), ..self.counts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(ledger: &mut Ledger, daemon: Pid, rank: Pid, size: u64) {
        let place = Some(Place { rank: rank as u64, size });
        ledger.record(RankEvent::RankStarted { daemon, rank, place }, false);
    }

    #[test]
    fn only_ranks_that_were_seen_to_exit_with_0_ended_well() {
        let mut ledger = Ledger::default();
        for rank in [0, 0, 1, 2, 3] {
            start(&mut ledger, 9, rank, 6);
        }
        for (child, exit) in [(0, Some(0)), (1, Some(3)), (2, None), (77, Some(0)), (0, Some(0))] {
            ledger.record(RankEvent::ChildEnded { daemon: 9, child, exit }, false);
        }
        let counts = Ranks { launched: 6, started: 4, running: 1, with_sectcp: 0, ended_well: 1, exited: 2, lost: 0 };
        assert_eq!(ledger.counts(), counts);

        ledger.close();
        assert_eq!(ledger.counts(), Ranks { running: 0, lost: 1, ..counts });
    }

    #[test]
    fn a_daemon_that_dies_loses_its_ranks_unless_they_have_ended_or_it_has_said_so() {
        let mut ledger = Ledger::default();
        for daemon in 1..=4 {
            ledger.record(RankEvent::DaemonStarted(daemon), false);
        }
        for daemon in 2..=4 {
            start(&mut ledger, daemon, daemon * 10, 99);
        }
        ledger.record(RankEvent::ChildEnded { daemon: 3, child: 30, exit: Some(0) }, false);
        ledger.record(RankEvent::DaemonExits(4), false);
        assert_eq!([1, 2, 3, 4].map(|daemon| ledger.record(RankEvent::DaemonGone(daemon), false)), [1, 1, 0, 0]);
    }
}
