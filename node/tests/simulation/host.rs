//! One node: the product's [`Job`], with a stand-in for the runtime and for a platform that runs one rank.

use std::collections::BTreeMap;
use std::time::Duration;

use secmpi_node::{Action, CommandId, Event, Job, Membership, Place, RankEvent};
use secmpi_proto::liveness::Liveness;
use secmpi_proto::peer::Notice;
use secmpi_proto::request::Refusal;
use secmpi_proto::status::{DrivenBy, Phase};

use crate::network::{CLIENT, Condition, Message, Network, SERVER};
use crate::scenario::{Fate, Machine, Scenario};

const KILLED: u8 = 137;

/// What has truly become of a node's rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rank {
    NotStarted,
    Running { until: Duration },
    Saving { until: Duration },
    Exited(u8),
    Saved,
    Killed { was_saving: bool },
}

/// A request whose reply has to wait.
#[derive(Clone, Copy, PartialEq)]
enum Pending {
    Join,
    Run,
    TakeTurn,
    Finish,
}

/// One session of the owner's.
struct Visitor {
    liveness: Liveness,
    pending: Option<Pending>,
    is_watching: bool,
    last_report: Option<(Phase, DrivenBy, bool)>,
    has_output_ended: bool,
}

pub struct Host<'a> {
    scenario: &'a Scenario,
    index: usize,
    /// It is claimed at the time that stands beside it.
    job: Option<(Job, Duration)>,
    pub is_dead: bool,
    visitors: BTreeMap<usize, Visitor>,
    /// The session of each link, and this node's end of it, by the other node's index.
    links: BTreeMap<usize, (usize, usize)>,
    /// What the platform will report at the next tick.
    soon: Vec<Event>,
    pub rank: Rank,
    /// On the first node, how many ranks mpirun still waits for.
    mpirun: Option<usize>,
    pub programs_started: usize,
    is_terminating: bool,
    pub stopped_at: Option<Duration>,
    pub killed_at: Option<Duration>,
    pub erased_at: Option<Duration>,
    pub was_told_to_erase: bool,
    /// When the node last heard a command that would fetch the results, or its job came to its end.
    pub last_wanted: Duration,
}

impl<'a> Host<'a> {
    pub fn new(scenario: &'a Scenario, index: usize) -> Self {
        Self {
            scenario,
            index,
            job: None,
            is_dead: false,
            visitors: BTreeMap::new(),
            links: BTreeMap::new(),
            soon: Vec::new(),
            rank: Rank::NotStarted,
            mpirun: None,
            programs_started: 0,
            is_terminating: false,
            stopped_at: None,
            killed_at: None,
            erased_at: None,
            was_told_to_erase: false,
            last_wanted: Duration::ZERO,
        }
    }

    pub fn condition(&self) -> Condition {
        match self.erased_at {
            _ if self.is_dead => Condition::Dead,
            Some(_) => Condition::Erased,
            None => Condition::Running,
        }
    }

    pub fn holds_a_job(&self) -> bool {
        self.job.is_some() && self.condition() == Condition::Running
    }

    pub fn was_started(&self) -> bool {
        self.job.as_ref().is_some_and(|(job, _)| job.was_started())
    }

    fn phase(&self) -> Phase {
        self.job.as_ref().map_or(Phase::Claimed, |(job, _)| job.phase())
    }

    pub fn tick(&mut self, network: &mut Network) {
        if self.is_dead {
            return;
        }
        for event in std::mem::take(&mut self.soon) {
            let is_prepared = matches!(event, Event::Prepared);
            self.handle(network, event);
            if is_prepared && self.index > 0 && self.phase() == Phase::Joined {
                let session = network.open([Machine::Node(self.index), Machine::Node(0)]);
                self.links.insert(0, (session, CLIENT));
            }
        }
        for session in 0..network.sessions.len() {
            match network.sessions[session].machines {
                [Machine::Command(_), Machine::Node(node)] if node == self.index => self.serve_owner(network, session),
                [Machine::Node(peer), Machine::Node(0)] if self.index == 0 => self.accept_link(network, peer, session),
                _ => {}
            }
        }
        for (peer, link) in self.links.clone() {
            self.serve_peer(network, peer, link);
        }
        self.run_processes(network);
        if self.is_timeout_due(network.now) {
            self.handle(network, Event::Timeout);
            assert!(!self.is_timeout_due(network.now), "a timeout has changed nothing");
        }
        self.answer_visitors(network);
    }

    fn is_timeout_due(&self, now: Duration) -> bool {
        let Some((job, claimed)) = &self.job else { return false };
        job.deadline().is_some_and(|deadline| *claimed + deadline <= now)
    }

    fn handle(&mut self, network: &mut Network, event: Event) {
        let Some((job, claimed)) = &mut self.job else { return };
        if job.phase() < Phase::Over || job.driver().is_some() {
            self.last_wanted = network.now;
        }
        job.handle(network.now - *claimed, event);
        self.take_actions(network);
    }

    fn take_actions(&mut self, network: &mut Network) {
        if self.phase() == Phase::Stopping {
            self.stopped_at.get_or_insert(network.now);
        }
        while let Some(action) = self.job.as_mut().and_then(|(job, _)| job.next_action()) {
            assert!(self.erased_at.is_none(), "{action:?} follows the erasing");
            match action {
                Action::Notify(notice) => self.send_to_peers(network, || Message::Notice(notice.clone())),
                Action::StartProgram => {
                    self.programs_started += 1;
                    self.mpirun = Some(self.scenario.ranks.len());
                    self.soon.push(Event::ProgramStarted);
                    self.send_to_peers(network, || Message::StartRank);
                    self.start_rank(network);
                }
                Action::Terminate { .. } => {
                    self.is_terminating = true;
                    if matches!(self.rank, Rank::Running { .. }) {
                        self.rank = Rank::Saving { until: network.now + self.scenario.ranks[self.index].saves_for };
                    }
                }
                Action::KillAll => {
                    self.kill_processes(network.now);
                    self.soon.push(Event::AllKilled);
                }
                Action::Erase => self.erase(network),
            }
        }
    }

    fn erase(&mut self, network: &mut Network) {
        self.kill_processes(network.now);
        self.erased_at = Some(network.now);
        for (session, end) in std::mem::take(&mut self.links).into_values() {
            network.close(session, end);
        }
        for (&session, _) in self.visitors.iter().filter(|(_, visitor)| visitor.liveness != Liveness::Up) {
            network.close(session, SERVER);
        }
    }

    fn send_to_peers(&self, network: &mut Network, message: impl Fn() -> Message) {
        for &(session, end) in self.links.values() {
            network.send(session, end, message());
        }
    }

    fn start_rank(&mut self, network: &mut Network) {
        let plan = self.scenario.ranks[self.index];
        if self.phase() >= Phase::Ending {
            return;
        }
        assert!(self.was_started(), "a rank starts on a node that has not promised to keep the job");
        if plan.fate == Fate::NeverStarts {
            return self.tell_mpirun(network, 0);
        }
        self.rank = Rank::Running { until: network.now + plan.runs_for };
        let place = Some(Place { rank: self.index as u64, size: self.scenario.ranks.len() as u64 });
        self.handle(network, Event::Rank(RankEvent::RankStarted { daemon: 1, rank: 2, place }));
    }

    fn run_processes(&mut self, network: &mut Network) {
        let code = u8::from(self.scenario.ranks[self.index].fate == Fate::Fails);
        let ended = match self.rank {
            Rank::Running { until } if until <= network.now => Some((Rank::Exited(code), code)),
            Rank::Saving { until } if until <= network.now => Some((Rank::Saved, 0)),
            _ => None,
        };
        if let Some((rank, code)) = ended.filter(|_| self.soon.is_empty()) {
            self.rank = rank;
            self.handle(network, Event::Rank(RankEvent::ChildEnded { daemon: 1, child: 2, exit: Some(code) }));
            self.tell_mpirun(network, code);
        }
        let has_rank = matches!(self.rank, Rank::Running { .. } | Rank::Saving { .. });
        if self.is_terminating && !has_rank && self.mpirun.is_none() {
            self.is_terminating = false;
            self.soon.push(Event::AllExited);
        }
    }

    fn tell_mpirun(&mut self, network: &mut Network, code: u8) {
        if self.index > 0 {
            return self.send_to_peers(network, || Message::RankExited(code));
        }
        let Some(awaited) = &mut self.mpirun else { return };
        *awaited -= 1;
        if *awaited == 0 || code != 0 {
            self.mpirun = None;
            self.soon.extend([Event::ProgramExited(code), Event::OutputClosed]);
        }
    }

    fn kill_processes(&mut self, now: Duration) {
        self.killed_at.get_or_insert(now);
        if matches!(self.rank, Rank::Running { .. } | Rank::Saving { .. }) {
            self.rank = Rank::Killed { was_saving: matches!(self.rank, Rank::Saving { .. }) };
        }
        if self.mpirun.take().is_some() {
            self.soon.extend([Event::ProgramExited(KILLED), Event::OutputClosed]);
        }
    }

    fn accept_link(&mut self, network: &Network, peer: usize, session: usize) {
        if *network.liveness(session, SERVER) == Liveness::Up && self.erased_at.is_none() {
            self.links.entry(peer).or_insert((session, SERVER));
        }
    }

    fn serve_peer(&mut self, network: &mut Network, peer: usize, (session, end): (usize, usize)) {
        while let Some(message) = network.receive(session, end) {
            match message {
                Message::Notice(notice) => {
                    if notice == Notice::Start && self.phase() < Phase::Ending {
                        network.send(session, end, Message::Committed);
                    }
                    self.handle(network, Event::Peer(notice));
                }
                Message::Committed => self.handle(network, Event::PeerCommitted(peer)),
                Message::StartRank => self.start_rank(network),
                Message::RankExited(code) => self.tell_mpirun(network, code),
                other => panic!("a peer has sent {other:?}"),
            }
        }
        if let Some(loss) = network.loss(session, end) {
            self.handle(network, Event::PeerLost { node: peer, loss });
        }
    }

    fn serve_owner(&mut self, network: &mut Network, session: usize) {
        let liveness = network.liveness(session, SERVER).clone();
        if let Some(visitor) = self.visitors.get_mut(&session).filter(|visitor| visitor.liveness != liveness) {
            visitor.liveness = liveness.clone();
            self.handle(network, Event::CommandLiveness(CommandId(session as u64), liveness));
        }
        while let Some(request) = network.receive(session, SERVER) {
            if let Some(answer) = self.take_request(network, session, request).transpose() {
                self.reply(network, session, answer);
            }
        }
    }

    /// Returns `None` for a request that gets no reply, or gets it later.
    fn take_request(&mut self, network: &mut Network, session: usize, request: Message) -> Result<Option<()>, Refusal> {
        let id = CommandId(session as u64);
        if matches!(request, Message::Claim | Message::Resume(_)) {
            return self.admit(network, session, request).map(Some);
        }
        let (job, claimed) = self.job.as_mut().ok_or(Refusal::NoJob)?;
        let visitor = self.visitors.get_mut(&session).ok_or(Refusal::NoJob)?;
        let mut replies_now = false;
        match request {
            Message::Join => {
                let names = (0..self.scenario.ranks.len()).map(|node| format!("node{node}")).collect();
                job.join(Membership { node: self.index, names, times: self.scenario.times, is_mpirun: true })?;
                visitor.pending = Some(Pending::Join);
                self.soon.push(Event::Prepared);
            }
            Message::Run => {
                job.run(network.now - *claimed)?;
                visitor.pending = Some(Pending::Run);
                self.take_actions(network);
            }
            Message::Watch => visitor.is_watching = true,
            Message::Stop => self.handle(network, Event::Stop),
            Message::TakeTurn => {
                visitor.pending = Some(Pending::TakeTurn);
                self.handle(network, Event::TakeTurn(id));
            }
            Message::Finish(failure) => {
                visitor.pending = Some(Pending::Finish);
                self.handle(network, Event::CommandFetches(id));
                self.handle(network, Event::Finish(failure));
            }
            Message::Fetch if job.phase() == Phase::Erased => {
                assert!(self.was_told_to_erase, "the node has erased the job during a fetch");
                return Err(Refusal::NoJob);
            }
            Message::Fetch => replies_now = true,
            Message::Erase(outcome) => {
                self.was_told_to_erase |= self.erased_at.is_none();
                self.handle(network, Event::Erase(outcome));
                replies_now = true;
            }
            other => panic!("a command has sent {other:?}"),
        }
        Ok(replies_now.then_some(()))
    }

    fn admit(&mut self, network: &mut Network, session: usize, request: Message) -> Result<(), Refusal> {
        let id = CommandId(session as u64);
        match request {
            Message::Resume(role) if self.holds_a_job() => self.handle(network, Event::CommandArrived(id, role)),
            Message::Claim => self.job = Some((Job::new(id), network.now)),
            _ => return Err(Refusal::NoJob),
        }
        let visitor = Visitor {
            liveness: Liveness::Up,
            pending: None,
            is_watching: false,
            last_report: None,
            has_output_ended: false,
        };
        self.visitors.insert(session, visitor);
        Ok(())
    }

    fn reply(&self, network: &mut Network, session: usize, answer: Result<(), Refusal>) {
        let status = |()| {
            let (job, claimed) = self.job.as_ref().expect("only a node with a job agrees to anything");
            Box::new(job.status(network.now - *claimed, CommandId(session as u64)))
        };
        let reply = Message::Reply(answer.map(status));
        network.send(session, SERVER, reply);
    }

    /// The answer to a waiting request, once there is one.
    fn outcome_of(&self, network: &Network, session: usize, pending: Pending) -> Option<Result<(), Refusal>> {
        let (job, _) = self.job.as_ref()?;
        let is_linked = |&(link, end): &(usize, usize)| *network.liveness(link, end) == Liveness::Up;
        let is_done = match pending {
            Pending::Join | Pending::Run if job.ensure_not_over().is_err() && self.programs_started == 0 => {
                return Some(job.ensure_not_over());
            }
            Pending::Join => job.phase() == Phase::Joined && (self.index == 0 || self.links.values().any(is_linked)),
            Pending::Run => self.programs_started > 0,
            Pending::TakeTurn => job.driver() == Some(CommandId(session as u64)) || job.phase() == Phase::Erased,
            Pending::Finish => job.phase() >= Phase::Over,
        };
        is_done.then_some(Ok(()))
    }

    fn answer_visitors(&mut self, network: &mut Network) {
        for session in Vec::from_iter(self.visitors.keys().copied()) {
            let pending = self.visitors[&session].pending;
            let answer = pending.and_then(|pending| self.outcome_of(network, session, pending));
            let is_answered = answer.is_some();
            if let Some(answer) = answer {
                self.reply(network, session, answer);
            }

            let (job, claimed) = self.job.as_ref().expect("a node without a job has no visitors");
            let visitor = self.visitors.get_mut(&session).expect("it was listed above");
            if is_answered {
                visitor.pending = None;
            }
            if !visitor.is_watching || matches!(visitor.liveness, Liveness::Lost(_)) {
                continue;
            }
            let status = job.status(network.now - *claimed, CommandId(session as u64));
            let report = Some((status.phase, status.driven_by, status.failure.is_some()));
            if visitor.last_report != report {
                visitor.last_report = report;
                network.send(session, SERVER, Message::Changed(Box::new(status)));
            }
            if self.index == 0 && job.phase() >= Phase::Over && !visitor.has_output_ended {
                visitor.has_output_ended = true;
                network.send(session, SERVER, Message::OutputEnded);
            }
        }
    }
}
