//! One job on one node, from its claim until it is erased. [`crate::state`] draws its states.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use secmpi_proto::peer::Notice;
use secmpi_proto::plan::Times;
use secmpi_proto::request::Refusal;
use secmpi_proto::status::{DrivenBy, Phase, Sealing, Status, status_of_signal};

use crate::commands::{CommandId, Commands};
use crate::event::{Action, Event, Membership, Observation};
use crate::ledger::{Ledger, RankEvent};
use crate::state::State;

/// A scheduler that signals every process of a job on a node has done so within this time.
pub const SIGNAL_SPREAD: Duration = Duration::from_millis(300);
/// A `SIGTERM` that a launcher had no longer ago than this is taken to be the scheduler's, which all processes had.
const RECENT_SIGNAL: Duration = Duration::from_millis(1200);
/// How long, after the program exits, output is awaited from other processes that share its streams.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);
/// How long a launcher that is itself ending may take to see its ranks end.
const REAP_LIMIT: Duration = Duration::from_secs(3);
/// How long mpirun gets to end by itself after a rank's fault.
const FAULT_LIMIT: Duration = Duration::from_secs(10);
/// How long a node that has been told nothing of the job stays claimed for a silent owner.
const CLAIM_LIMIT: Duration = Duration::from_secs(15);
/// One bad link makes many ranks report; the first and the last few say enough.
const MAX_FAULTS: usize = 16;
const MAX_BLOCKED: usize = 8;
const STOPPED_EARLY: &str = "the job was stopped before it started";

/// Every `now` is the time since the job was claimed.
pub struct Job {
    state: State,
    membership: Option<Membership>,
    commands: Commands,
    ledger: Ledger,
    /// What the owner is told, but for the fields that [`Self::status`] works out.
    status: Status,
    actions: VecDeque<Action>,
    /// For each node that is waited for, how many sessions and ranks wait.
    silences: BTreeMap<usize, usize>,
    /// The other nodes that need this one no longer: they have sealed their results, or are lost.
    settled_peers: BTreeSet<usize>,
    is_output_closed: bool,
    started_at: Option<Duration>,
    ended_at: Option<Duration>,
    first_fault_at: Option<Duration>,
    launcher_terminated_at: Option<Duration>,
    snapshot_at: Option<Duration>,
}

impl Job {
    /// The job as `claimant` has just claimed it.
    pub fn new(claimant: CommandId) -> Self {
        let mut commands = Commands::default();
        commands.add(claimant, secmpi_proto::control::Role::Driver);
        Self {
            state: State::Claimed,
            membership: None,
            commands,
            ledger: Ledger::default(),
            status: Status::default(),
            actions: VecDeque::new(),
            silences: BTreeMap::new(),
            settled_peers: BTreeSet::new(),
            is_output_closed: false,
            started_at: None,
            ended_at: None,
            first_fault_at: None,
            launcher_terminated_at: None,
            snapshot_at: None,
        }
    }

    /// The owner has sent the plan. The platform answers with [`Event::Prepared`] or [`Event::Failed`].
    pub fn join(&mut self, membership: Membership) -> Result<(), Refusal> {
        self.ensure_not_over()?;
        if self.state != State::Claimed {
            return Err(Refusal::AlreadyJoined);
        }
        self.membership = Some(membership);
        self.state = State::Preparing;
        Ok(())
    }

    /// The owner asks the first node to start the program.
    pub fn run(&mut self, now: Duration) -> Result<(), Refusal> {
        self.ensure_not_over()?;
        let Some(membership) = self.membership.as_ref().filter(|_| self.phase() >= Phase::Joined) else {
            return Err(Refusal::NoRoster);
        };
        if self.state != State::Joined || membership.node != 0 {
            return Err(Refusal::AlreadyStarted);
        }
        let awaited = BTreeSet::from_iter(1..membership.names.len());
        self.started_at = Some(now);
        self.state = State::Committing { awaited };
        self.actions.push_back(Action::Notify(Notice::Start));
        self.advance(now);
        Ok(())
    }

    /// The owner asks for a command to be run beside the program. It is counted before it starts.
    pub fn exec(&mut self) -> Result<(), Refusal> {
        self.ensure_not_over()?;
        match self.phase() {
            Phase::Running => self.status.exec_commands += 1,
            Phase::Stopping => return Err(Refusal::Over(Some("the job is being stopped".into()))),
            _ => return Err(Refusal::NotStarted),
        }
        Ok(())
    }

    /// Refuses once the job may start no more processes.
    pub fn ensure_not_over(&self) -> Result<(), Refusal> {
        if self.phase() >= Phase::Ending { Err(Refusal::Over(self.status.failure.clone())) } else { Ok(()) }
    }

    pub fn handle(&mut self, now: Duration, event: Event) {
        if self.state == State::Erased {
            return;
        }
        match event {
            Event::CommandArrived(id, role) => self.commands.add(id, role),
            Event::CommandLiveness(id, liveness) => self.commands.set_liveness(now, id, &liveness),
            Event::CommandFetches(id) if self.was_started() => self.commands.note_fetch(id),
            // Before the start, files only go to the node.
            Event::CommandFetches(_) => {}
            Event::TakeTurn(id) => self.commands.ask_for_turn(id),
            Event::Stop | Event::Peer(Notice::Stop) => self.stop(now),
            Event::Finish(failure) => self.finish(now, failure),
            Event::Erase(outcome) => {
                self.status.outcome = outcome;
                self.erase(now);
            }
            Event::WillSeal => self.status.sealing = Sealing::Pending,

            Event::Peer(Notice::Start) => self.commit(now),
            Event::Peer(Notice::End(failure)) => self.end(now, failure),
            Event::PeerCommitted(node) => {
                if let State::Committing { awaited } = &mut self.state {
                    awaited.remove(&node);
                }
            }
            Event::PeerSealed(node) => _ = self.settled_peers.insert(node),
            // It means nothing without its sender, which `PeerSealed` names.
            Event::Peer(Notice::Sealed) => {}
            Event::PeerSilence { node, is_silent } => self.count_silence(node, is_silent),
            Event::PeerLost { node, loss } => {
                self.settled_peers.insert(node);
                let failure = format!("{} lost its link to {}: {loss}", self.own_name(), self.name(node));
                self.end(now, Some(failure));
            }

            Event::Prepared if self.state == State::Preparing => self.state = State::Joined,
            // The job ended while the program was being started, and the killing may have missed it.
            Event::ProgramStarted if matches!(self.state, State::Killing | State::Over { .. }) => {
                self.actions.push_back(Action::KillAll);
            }
            Event::ProgramExited(code) => self.program_exited(now, code),
            Event::OutputClosed => self.is_output_closed = true,
            Event::Rank(event) => self.record_rank_event(now, event),
            Event::RankFault(message) => self.record_fault(now, message),
            Event::LauncherTerminated => self.launcher_terminated_at = Some(now),
            Event::AllExited if matches!(self.state, State::InGrace { .. }) => self.kill_all(now),
            Event::AllKilled if self.state == State::Killing => self.state = State::Over { since: now },
            Event::Sealed(Ok(())) => self.sealed(),
            Event::Sealed(Err(why)) => self.status.sealing = Sealing::Failed(why),
            Event::Failed(failure) => self.end(now, Some(failure)),
            Event::Observed(observation) => self.observe(now, observation),

            // The first four have been overtaken by another event.
            Event::Prepared | Event::ProgramStarted | Event::AllExited | Event::AllKilled | Event::Timeout => {}
        }
        self.advance(now);
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When [`Event::Timeout`] is next due, unless another event comes first.
    pub fn deadline(&self) -> Option<Duration> {
        [self.state_deadline(), self.fault_deadline(), self.erase_deadline()].into_iter().flatten().min()
    }

    fn state_deadline(&self) -> Option<Duration> {
        match self.state {
            State::Draining { not_before, .. } if self.is_output_closed => Some(not_before),
            State::Draining { until, .. } => Some(until),
            State::Signalled { until, .. } | State::InGrace { until } | State::Reaping { until } => Some(until),
            _ => None,
        }
    }

    fn fault_deadline(&self) -> Option<Duration> {
        let applies = self.is_mpirun() && self.phase() == Phase::Running;
        self.first_fault_at.filter(|_| applies).map(|fault| fault + FAULT_LIMIT)
    }

    /// When the node may erase the job without being asked to.
    fn erase_deadline(&self) -> Option<Duration> {
        let was_started = self.started_at.is_some();
        let last_driven = self.commands.last_driven();
        match self.state {
            State::Erased => None,
            // A job that has not started has no results, and is nothing without the command that was starting it.
            _ if !was_started && !self.commands.may_have_driver() => Some(Duration::ZERO),
            State::Claimed if self.commands.driver().is_none() => Some(last_driven + CLAIM_LIMIT),
            State::Over { .. } if self.must_seal() => None,
            State::Over { .. } if self.may_leave_after_sealing() => Some(Duration::ZERO),
            State::Over { since } if !self.commands.are_using_the_job() => {
                let keep = Duration::from_secs(self.times().keep.into());
                Some(since.max(last_driven) + keep)
            }
            _ => None,
        }
    }

    /// The first node waits for all others, and they wait for the first. A node that left sooner would look lost to one
    /// that is still writing its checkpoint. A driver that is there erases the job itself, once it can read the store.
    fn may_leave_after_sealing(&self) -> bool {
        let Some(membership) = &self.membership else { return false };
        let mut awaited = if membership.node == 0 { 1..membership.names.len() } else { 0..1 };
        let are_peers_settled = awaited.all(|node| self.settled_peers.contains(&node));
        self.status.sealing == Sealing::Done && self.driver().is_none() && are_peers_settled
    }

    /// Whether the platform is to seal the job's results now. It answers with [`Event::Sealed`].
    pub fn must_seal(&self) -> bool {
        self.status.sealing == Sealing::Pending && self.was_started() && self.phase() == Phase::Over
    }

    /// Takes the steps that wait for nothing but a time or a count.
    fn advance(&mut self, now: Duration) {
        let is_due = |deadline: Option<Duration>| deadline.is_some_and(|deadline| deadline <= now);
        if is_due(self.fault_deadline()) {
            let failure = format!("mpirun did not end after the fault on {}", self.own_name());
            self.end(now, Some(failure));
        }
        if matches!(&self.state, State::Committing { awaited } if awaited.is_empty()) {
            self.state = State::Running;
            self.actions.push_back(Action::StartProgram);
        }
        while is_due(self.state_deadline()) {
            self.leave_timed_state(now);
        }
        if matches!(self.state, State::Reaping { .. }) && self.ledger.running() == 0 {
            self.kill_all(now);
        }
        if is_due(self.erase_deadline()) {
            self.erase(now);
        }
    }

    fn leave_timed_state(&mut self, now: Duration) {
        match self.state {
            State::Draining { .. } => self.end(now, None),
            State::Signalled { grace_ends, .. } => {
                let is_signalled = self.launcher_terminated_at.is_some_and(|when| now - when <= RECENT_SIGNAL);
                self.actions.push_back(Action::Terminate { is_signalled });
                self.state = State::InGrace { until: grace_ends };
            }
            State::InGrace { .. } => {
                self.status.outlasted_grace = true;
                self.kill_all(now);
            }
            _ => self.kill_all(now),
        }
    }

    fn commit(&mut self, now: Duration) {
        if self.state == State::Joined {
            self.started_at = Some(now);
            self.state = State::Running;
        }
    }

    fn program_exited(&mut self, now: Duration, code: u8) {
        if self.phase() < Phase::Ending {
            self.status.exit = Some(code);
        }
        if self.state == State::Running {
            // The same `SIGTERM` may be on its way to the agent, and then the ranks are owed their grace period.
            let was_terminated = code == status_of_signal(libc::SIGTERM);
            let not_before = if was_terminated { now + SIGNAL_SPREAD } else { now };
            self.state = State::Draining { not_before, until: not_before + DRAIN_LIMIT };
        }
    }

    /// Begins the grace period, unless the program has not started or has ended.
    fn stop(&mut self, now: Duration) {
        match self.state {
            State::Claimed | State::Preparing | State::Joined | State::Committing { .. } => {
                self.end(now, Some(STOPPED_EARLY.into()));
            }
            State::Running | State::Draining { .. } => {
                let grace_ends = now + Duration::from_secs(self.times().grace.into());
                self.state = State::Signalled { until: grace_ends.min(now + SIGNAL_SPREAD), grace_ends };
                self.status.was_stopped = true;
                self.actions.push_back(Action::Notify(Notice::Stop));
            }
            _ => {}
        }
    }

    /// Has the job's processes ended. Only the first failure counts, and none once the job is ending.
    fn end(&mut self, now: Duration, failure: Option<String>) {
        if self.phase() >= Phase::Ending {
            return;
        }
        self.status.failure = self.status.failure.take().or(failure);
        match self.state {
            // A checkpoint is worth finishing even when another node has failed.
            State::Signalled { .. } | State::InGrace { .. } => {}
            State::Claimed | State::Preparing => self.state = State::Over { since: now },
            _ => {
                self.actions.push_back(Action::Notify(Notice::End(self.status.failure.clone())));
                match self.status.failure {
                    Some(_) => self.kill_all(now),
                    None => self.state = State::Reaping { until: now + REAP_LIMIT },
                }
            }
        }
    }

    /// As [`Self::end`], but a failure that the owner has found cuts the grace period short.
    fn finish(&mut self, now: Duration, failure: Option<String>) {
        let is_urgent = failure.is_some();
        self.end(now, failure);
        if is_urgent && self.phase() == Phase::Stopping {
            self.kill_all(now);
        }
    }

    fn kill_all(&mut self, now: Duration) {
        self.ledger.close();
        self.ended_at = Some(now);
        self.state = State::Killing;
        self.actions.push_back(Action::KillAll);
    }

    fn sealed(&mut self) {
        self.status.sealing = Sealing::Done;
        // The others learn of the first node's by its leaving.
        if self.membership.as_ref().is_some_and(|membership| membership.node > 0) {
            self.actions.push_back(Action::Notify(Notice::Sealed));
        }
    }

    fn erase(&mut self, now: Duration) {
        self.ended_at.get_or_insert(now);
        self.state = State::Erased;
        self.actions.push_back(Action::Erase);
    }

    fn record_rank_event(&mut self, now: Duration, event: RankEvent) {
        // Whatever happens to processes from here on is this node's own doing.
        if matches!(self.state, State::Killing | State::Over { .. }) {
            return;
        }
        let is_first = self.membership.as_ref().is_some_and(|membership| membership.node == 0);
        let lost = self.ledger.record(event, is_first);
        // mpirun's own death shows in its exit status, and in a shell the next mpirun may well succeed.
        if lost > 0 && self.is_mpirun() && !is_first {
            let failure = format!("mpirun's daemon on {} was killed", self.own_name());
            self.end(now, Some(failure));
        }
    }

    fn record_fault(&mut self, now: Duration, message: String) {
        if self.status.faults.len() == MAX_FAULTS {
            self.status.faults.remove(MAX_FAULTS / 2);
        }
        self.status.faults.push(message);
        self.status.fault_count += 1;
        self.first_fault_at.get_or_insert(now);
    }

    fn count_silence(&mut self, node: usize, is_silent: bool) {
        let waiting = self.silences.entry(node).or_default();
        *waiting = if is_silent { *waiting + 1 } else { waiting.saturating_sub(1) };
        self.silences.retain(|_, waiting| *waiting > 0);
    }

    fn observe(&mut self, now: Duration, observation: Observation) {
        match observation {
            Observation::UsesPrivateDirectory => self.status.uses_private_directory = true,
            Observation::Blocked(wanted) => {
                if self.status.blocked.len() < MAX_BLOCKED && !self.status.blocked.contains(&wanted) {
                    self.status.blocked.push(wanted);
                }
            }
            Observation::Socket(user) => self.status.socket_user = self.status.socket_user.max(Some(user)),
            Observation::Unattested(why) => self.status.unattested = why,
            Observation::Volume(volume) => {
                if volume.snapshot != self.status.volume.snapshot {
                    self.snapshot_at = Some(now);
                }
                self.status.volume = volume;
            }
        }
    }

    pub fn phase(&self) -> Phase {
        self.state.phase()
    }

    /// For the agent's log.
    pub fn state_name(&self) -> &'static str {
        self.state.name()
    }

    pub fn driver(&self) -> Option<CommandId> {
        self.commands.driver()
    }

    pub fn was_started(&self) -> bool {
        self.started_at.is_some()
    }

    /// Whether another job may take the node: it has been told nothing, and the command that claimed it is silent.
    pub fn is_unused_claim(&self) -> bool {
        self.state == State::Claimed && self.driver().is_none()
    }

    /// The job as the command `viewer` sees it. The platform adds what it alone can measure.
    pub fn status(&self, now: Duration, viewer: CommandId) -> Status {
        let driven_by = match self.driver() {
            None => DrivenBy::Nobody,
            Some(driver) if driver == viewer => DrivenBy::You,
            Some(_) => DrivenBy::Another,
        };
        let running = self.started_at.map(|start| self.ended_at.unwrap_or(now) - start);
        Status {
            phase: self.phase(),
            driven_by,
            was_started: self.was_started(),
            seconds_running: running.unwrap_or_default().as_secs(),
            silent: self.silences.keys().copied().collect(),
            ranks: self.ledger.counts(),
            seconds_since_snapshot: self.snapshot_at.map(|snapshot| (now - snapshot).as_secs()),
            ..self.status.clone()
        }
    }

    fn times(&self) -> Times {
        self.membership.as_ref().map_or(Times::DEFAULT, |membership| membership.times)
    }

    fn is_mpirun(&self) -> bool {
        self.membership.as_ref().is_some_and(|membership| membership.is_mpirun)
    }

    fn name(&self, node: usize) -> &str {
        self.membership.as_ref().and_then(|membership| membership.names.get(node)).map_or("a node", String::as_str)
    }

    fn own_name(&self) -> &str {
        self.membership.as_ref().map_or("a node", |membership| self.name(membership.node))
    }
}
