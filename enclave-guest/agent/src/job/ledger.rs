//! Which ranks began on this node, and how each ended. A launcher's exit status alone does not tell: Open MPI 5 exits
//! with 0 when it loses a daemon.

use std::collections::{HashMap, HashSet};

use secmpi_proto::status::Ranks;

/// Processes are known by their IDs within the job.
#[derive(Default)]
pub(crate) struct Ledger {
    daemons: HashMap<i32, Daemon>,
    counts: Ranks,
}

#[derive(Default)]
struct Daemon {
    running: HashSet<i32>,
    has_started_any: bool,
}

impl Ledger {
    pub fn daemon_began(&mut self, daemon: i32) {
        self.daemons.entry(daemon).or_default();
    }

    pub fn rank_began(&mut self, daemon: i32, rank: i32) {
        let daemon = self.daemons.entry(daemon).or_default();
        daemon.has_started_any = true;
        self.counts.started += u64::from(daemon.running.insert(rank));
    }

    pub fn rank_has_sectcp(&mut self) {
        self.counts.with_sectcp += 1;
    }

    /// `status` is that of `waitpid`. A daemon has other children too.
    pub fn child_ended(&mut self, daemon: i32, child: i32, status: i32) {
        if self.daemons.get_mut(&daemon).is_some_and(|daemon| daemon.running.remove(&child)) {
            self.counts.exited += u64::from(libc::WIFEXITED(status));
            self.counts.ended_well += u64::from(status == 0);
        }
    }

    /// It has told its launcher of whatever it left unfinished.
    pub fn daemon_exits(&mut self, daemon: i32) {
        self.daemons.remove(&daemon);
    }

    /// Returns whether the daemon died with work undone. One that had started no rank yet may have been about to, which
    /// its caller would see unless it `is_remote`.
    pub fn daemon_is_gone(&mut self, daemon: i32, is_remote: bool) -> bool {
        let undone = |daemon: Daemon| daemon.running.len().max((is_remote && !daemon.has_started_any).into());
        let lost = self.daemons.remove(&daemon).map_or(0, undone);
        self.counts.lost += lost as u64;
        lost > 0
    }

    pub fn running(&self) -> u64 {
        self.daemons.values().map(|daemon| daemon.running.len() as u64).sum()
    }

    /// The counts if the job ended now.
    pub fn tally(&self) -> Ranks {
        Ranks { lost: self.counts.lost + self.running(), ..self.counts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ranks_that_were_seen_to_exit_with_0_ended_well() {
        let mut ledger = Ledger::default();
        (1..=4).for_each(|rank| ledger.rank_began(9, rank));
        for (child, status) in [(1, 0), (2, 3 << 8), (3, libc::SIGKILL), (77, 0), (1, 0)] {
            ledger.child_ended(9, child, status);
        }
        let counts = Ranks { started: 4, with_sectcp: 0, ended_well: 1, exited: 2, lost: 1 };
        assert_eq!(ledger.tally(), counts);
        ledger.daemon_exits(9);
        assert!(!ledger.daemon_is_gone(9, true));
        assert_eq!(ledger.tally(), Ranks { lost: 0, ..counts });
    }

    #[test]
    fn a_daemon_that_dies_loses_its_ranks_unless_they_have_all_ended() {
        let mut ledger = Ledger::default();
        (1..=3).for_each(|daemon| ledger.daemon_began(daemon));
        ledger.rank_began(2, 20);
        ledger.rank_began(3, 30);
        ledger.child_ended(3, 30, 0);
        assert_eq!([1, 2, 3].map(|daemon| ledger.daemon_is_gone(daemon, true)), [true, true, false]);
        assert_eq!(ledger.tally().lost, 2);
    }
}
