//! What a seed stands for: a job, the commands that come to it, and what goes wrong.

use std::ops::Range;
use std::time::Duration;

use secmpi_proto::plan::Times;

/// Every disturbance begins within this time, which covers every step of an undisturbed job.
const HORIZON_MS: u64 = 16_000;
const PATIENCE: u32 = 30;
pub const GRACE: u32 = 6;

#[derive(Debug)]
pub struct Scenario {
    pub seed: u64,
    /// One for each node.
    pub ranks: Vec<RankPlan>,
    /// The nodes are reached by logins, which can prove that an agent has ended. Otherwise their agents are standing.
    pub has_logins: bool,
    pub times: Times,
    /// The most that a message is delayed.
    pub latency: Duration,
    pub outages: Vec<Outage>,
    pub incidents: Vec<(Duration, Incident)>,
}

#[derive(Clone, Copy, Debug)]
pub struct RankPlan {
    pub runs_for: Duration,
    /// How long it takes to write a checkpoint after `SIGTERM`.
    pub saves_for: Duration,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Succeeds,
    Fails,
    /// Its daemon never starts it, and tells mpirun that all is well.
    NeverStarts,
}

/// One machine is off the network for a time.
#[derive(Debug)]
pub struct Outage {
    pub machine: Machine,
    pub during: Range<Duration>,
    /// Connections are reset and refused, as by a firewall. Otherwise packets just vanish.
    pub resets: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Machine {
    Node(usize),
    /// Each of the owner's commands runs on a machine of its own. The first is `secmpi run`.
    Command(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Incident {
    Attach,
    Stop,
    KillRun,
    InterruptRun,
    KillAgent(usize),
}

impl Scenario {
    pub fn draw(seed: u64) -> Self {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let millis = |rng: &mut fastrand::Rng, range: Range<u64>| Duration::from_millis(rng.u64(range));
        let nodes = rng.usize(1..=4);

        let mut ranks = Vec::new();
        for _ in 0..nodes {
            let fate = match rng.u8(0..30) {
                0 => Fate::Fails,
                1 => Fate::NeverStarts,
                _ => Fate::Succeeds,
            };
            let saves_for = if rng.u8(0..8) == 0 { millis(rng, 9_000..12_000) } else { millis(rng, 0..4_000) };
            ranks.push(RankPlan { runs_for: millis(rng, 500..8_000), saves_for, fate });
        }

        let mut outages = Vec::new();
        for _ in 0..rng.usize(0..=3) {
            let machine =
                if rng.bool() { Machine::Node(rng.usize(0..nodes)) } else { Machine::Command(rng.usize(0..2)) };
            let begins = millis(rng, 0..HORIZON_MS);
            let lasts = if rng.u8(0..5) == 0 { millis(rng, 25_000..50_000) } else { millis(rng, 100..12_000) };
            outages.push(Outage { machine, during: begins..begins + lasts, resets: rng.bool() });
        }

        let mut incidents = Vec::new();
        for _ in 0..rng.usize(0..=3) {
            let incident = match rng.u8(0..10) {
                0..4 => Incident::Attach,
                4..6 => Incident::Stop,
                6..8 => Incident::KillRun,
                8 => Incident::InterruptRun,
                _ => Incident::KillAgent(rng.usize(0..nodes)),
            };
            incidents.push((millis(rng, 0..HORIZON_MS), incident));
        }

        let keep = if rng.u8(0..4) == 0 { 3 } else { 3600 };
        let times = Times { patience: PATIENCE, grace: GRACE, keep };
        Self { seed, ranks, has_logins: rng.bool(), times, latency: millis(rng, 1..600), outages, incidents }
    }

    pub fn has(&self, incident: Incident) -> bool {
        self.incidents.iter().any(|(_, other)| *other == incident)
    }

    /// Whether nothing but watchers and the network troubles a job whose ranks all succeed.
    fn is_only_watched(&self) -> bool {
        let is_only_watched = self.incidents.iter().all(|(_, incident)| *incident == Incident::Attach);
        is_only_watched && self.ranks.iter().all(|rank| rank.fate == Fate::Succeeds)
    }

    /// Whether the job must end with status 0, in some command: its outages are all well within its patience.
    pub fn must_succeed(&self) -> bool {
        let total: Duration = self.outages.iter().map(|outage| outage.during.end - outage.during.start).sum();
        // A node that refuses its very first connection fails the job at once, and loudly.
        let refuses_the_start = self.outages.iter().any(|outage| outage.during.start.is_zero());
        // After so short a time, results that nobody is fetching may rightly be erased.
        let may_expire = self.times.keep < PATIENCE && !self.outages.is_empty();
        self.is_only_watched() && total < Duration::from_secs(12) && !refuses_the_start && !may_expire
    }

    /// Whether `secmpi run` itself must fetch the results and exit with 0, however many commands watch.
    pub fn run_must_succeed(&self) -> bool {
        self.must_succeed() && (self.outages.is_empty() || !self.has(Incident::Attach))
    }
}
