//! Runs one scenario to its end, and checks what must hold whatever has happened.

use std::collections::BTreeSet;
use std::time::Duration;

use secmpi_node::driver::{Reason, Verb};

use crate::command::{Command, Disk};
use crate::host::{Host, Rank};
use crate::network::{Condition, Network, TICK};
use crate::scenario::{GRACE, Incident, Machine, Scenario};

/// Longer than all outages and all patience together.
const TIME_LIMIT: Duration = Duration::from_secs(300);

const SUCCEEDED: &str = "the job succeeded";
const OUTLASTED_RESET: &str = "it did so although connections were reset";
const WATCHED: &str = "a watcher reported the driver's outcome";
const TAKEN_OVER: &str = "a second command fetched the results";
const STOPPED: &str = "`stop` had the driver fetch a whole checkpoint";
const CUT_OFF: &str = "a checkpoint was cut off";
const ABANDONED: &str = "a job that never started was taken away";
const EXPIRED: &str = "results were erased after their time";
const GIVEN_UP: &str = "only `stop --force` would remove the record";
pub const MILESTONES: [&str; 9] =
    [SUCCEEDED, OUTLASTED_RESET, WATCHED, TAKEN_OVER, STOPPED, CUT_OFF, ABANDONED, EXPIRED, GIVEN_UP];

struct World<'a> {
    scenario: &'a Scenario,
    network: Network<'a>,
    hosts: Vec<Host<'a>>,
    commands: Vec<Command>,
    disk: Disk,
    reached: BTreeSet<&'static str>,
}

/// Returns the milestones that the scenario has reached.
pub fn run(scenario: &Scenario) -> BTreeSet<&'static str> {
    let mut world = World {
        scenario,
        network: Network::new(scenario),
        hosts: (0..scenario.ranks.len()).map(|node| Host::new(scenario, node)).collect(),
        commands: Vec::new(),
        disk: Disk::default(),
        reached: BTreeSet::new(),
    };
    world.start(Verb::Run);
    let outages_end = scenario.outages.iter().map(|outage| outage.during.end);
    let calm = outages_end.chain(scenario.incidents.iter().map(|(when, _)| *when)).max().unwrap_or_default();
    world.run_until(|world| world.network.now > calm + TICK && world.is_idle());

    // The owner returns once the network is mended, as every message advises.
    for verb in [Verb::Attach, Verb::Stop] {
        if world.disk.has_record {
            world.start(verb);
            world.run_until(World::is_idle);
        }
    }
    if world.disk.has_record {
        let has_lost_node = world.hosts.iter().any(|host| host.is_dead || !host.was_told_to_erase);
        assert!(has_lost_node, "the owner cannot end a job whose nodes are all well");
        world.reached.insert(GIVEN_UP);
    } else {
        world.run_until(|world| !world.hosts.iter().any(Host::holds_a_job));
    }
    world.check_the_end();
    world.reached
}

impl World<'_> {
    fn start(&mut self, verb: Verb) {
        let nodes = Vec::from_iter(self.hosts.iter().map(Host::condition));
        let machine = Machine::Command(self.commands.len());
        self.commands.push(Command::start(verb, machine, &mut self.network, &nodes));
    }

    fn is_idle(&self) -> bool {
        !self.commands.iter().any(Command::is_running)
    }

    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let limit = self.network.now + TIME_LIMIT;
        while !is_done(self) {
            assert!(self.network.now < limit, "a command or a node hangs");
            self.tick();
        }
    }

    fn tick(&mut self) {
        let this_tick = self.network.now..self.network.now + TICK;
        for &(_, incident) in self.scenario.incidents.iter().filter(|(when, _)| this_tick.contains(when)) {
            match incident {
                Incident::Attach if self.disk.has_record => self.start(Verb::Attach),
                Incident::Stop if self.disk.has_record => self.start(Verb::Stop),
                Incident::Attach | Incident::Stop => {}
                Incident::KillRun => self.commands[0].is_killed = self.commands[0].exit.is_none(),
                Incident::InterruptRun => self.commands[0].interrupt(),
                Incident::KillAgent(node) => self.hosts[node].is_dead = true,
            }
        }
        self.network.advance(|machine| match machine {
            Machine::Node(node) => self.hosts[node].condition(),
            Machine::Command(command) if self.commands[command].is_killed => Condition::Dead,
            Machine::Command(_) => Condition::Running,
        });

        for node in 0..self.hosts.len() {
            self.hosts[node].tick(&mut self.network);
            if self.hosts[node].erased_at == Some(self.network.now) {
                self.check_erasing(node);
            }
        }
        let had_record = self.disk.has_record;
        for command in &mut self.commands {
            command.tick(&mut self.network, &mut self.disk);
        }
        if had_record && !self.disk.has_record {
            assert!(!self.hosts.iter().any(Host::holds_a_job), "the record has gone while a node holds the job");
        }
    }

    /// A result is erased only once the owner has it, or its time has passed.
    fn check_erasing(&mut self, node: usize) {
        let host = &self.hosts[node];
        if host.rank == Rank::NotStarted {
            return;
        }
        if host.was_told_to_erase {
            return assert!(self.disk.fetched.contains(&node), "node{node} was erased before its files were fetched");
        }
        let waited = self.network.now - host.last_wanted;
        assert!(waited.as_secs() >= self.scenario.times.keep.into(), "node{node} kept its results for only {waited:?}");
        self.reached.insert(EXPIRED);
    }

    fn check_the_end(&mut self) {
        assert!(self.hosts[0].programs_started <= 1, "the program has started twice");
        self.check_receipts();
        self.check_exits();
        self.check_grace();
    }

    fn check_receipts(&mut self) {
        let has_succeeded = self.hosts.iter().all(|host| host.rank == Rank::Exited(0));
        let is_torn = self.hosts.iter().any(|host| matches!(host.rank, Rank::Killed { .. }));
        for (outcome, is_settled) in &self.disk.receipts {
            assert!(outcome.exit_status != 0 || has_succeeded, "a false success");
            assert!(!is_settled || !is_torn, "the files of a killed rank are called settled");
            if outcome.exit_status == 0 {
                assert!(
                    (0..self.hosts.len()).all(|node| self.disk.fetched.contains(&node)),
                    "success without all files"
                );
                self.reached.insert(SUCCEEDED);
            }
            if outcome.outlasted_grace {
                self.reached.insert(CUT_OFF);
            }
        }
        if self.scenario.must_succeed() {
            let last = self.disk.receipts.last().map(|(outcome, _)| outcome);
            assert!(last.is_some_and(|outcome| outcome.exit_status == 0), "a harmless fault has led to {last:?}");
            assert!(!self.disk.has_record, "a harmless fault has left a record");
            if self.scenario.outages.iter().any(|outage| outage.resets) {
                self.reached.insert(OUTLASTED_RESET);
            }
        }
    }

    fn check_exits(&mut self) {
        let has_clean_receipt = self.disk.receipts.iter().any(|(outcome, _)| outcome.exit_status == 0);
        for command in &self.commands {
            let Some(exit) = &command.exit else { continue };
            assert!(
                exit.code != 0 || has_clean_receipt,
                "{:?} has exited with 0, and nobody has the results",
                command.verb
            );
            let milestone = match (&exit.reason, command.verb) {
                (Reason::EndedElsewhere(Some(_)), Verb::Stop) if self.hosts[0].rank == Rank::Saved => STOPPED,
                (Reason::EndedElsewhere(Some(_)), _) => WATCHED,
                (Reason::Delivered { .. }, Verb::Attach | Verb::Stop) => TAKEN_OVER,
                (Reason::Abandoned(_), _) => ABANDONED,
                _ => continue,
            };
            self.reached.insert(milestone);
        }
        if self.scenario.run_must_succeed() {
            let exit = self.commands[0].exit.as_ref().expect("nothing has killed `run`");
            assert!(exit.code == 0 && matches!(exit.reason, Reason::Delivered { .. }), "`run` was disturbed: {exit:?}");
        }
    }

    /// `stop` alone never shortens the grace period, and a checkpoint that was cut off is never passed over.
    fn check_grace(&self) {
        let is_aborted =
            |(_, incident): &(Duration, Incident)| matches!(incident, Incident::InterruptRun | Incident::KillAgent(_));
        if self.scenario.incidents.iter().any(is_aborted) || self.reached.contains(EXPIRED) {
            return;
        }
        for (node, host) in
            self.hosts.iter().enumerate().filter(|(_, host)| host.rank == Rank::Killed { was_saving: true })
        {
            let had = host.killed_at.expect("it was killed") - host.stopped_at.expect("it was saving");
            let is_reported = self.disk.receipts.last().is_none_or(|(outcome, _)| outcome.outlasted_grace);
            assert!(had.as_secs() >= GRACE.into(), "node{node} had only {had:?} to save");
            assert!(is_reported, "the checkpoint of node{node} was cut off in silence");
        }
    }
}
