//! Sessions, as their users see them: messages arrive in order or the session is lost. Each end judges the other with
//! the product's own [`FailureDetector`].

use std::collections::VecDeque;
use std::time::Duration;

use secmpi_proto::control::Role;
use secmpi_proto::liveness::{FailureDetector, HEARTBEAT, Liveness, Loss};
use secmpi_proto::peer::Notice;
use secmpi_proto::request::Refusal;
use secmpi_proto::status::{Outcome, Status};

use crate::scenario::{Machine, Scenario};

pub const TICK: Duration = Duration::from_millis(250);
pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;

#[derive(Debug)]
pub enum Message {
    // From a command.
    Claim,
    Resume(Role),
    Join,
    Run,
    /// Asks for every new status, and for word of the output's end.
    Watch,
    Stop,
    TakeTurn,
    Finish(Option<String>),
    Fetch,
    Erase(Option<Outcome>),
    // To a command.
    Reply(Result<Box<Status>, Refusal>),
    Changed(Box<Status>),
    OutputEnded,
    // Between nodes. The last two stand for mpirun's talk with its daemon.
    Notice(Notice),
    Committed,
    StartRank,
    RankExited(u8),
}

pub struct Session {
    /// The client's machine, then the server's.
    pub machines: [Machine; 2],
    detectors: [FailureDetector; 2],
    /// What is on its way to each end, with the time at which it arrives.
    inboxes: [VecDeque<(Duration, Message)>; 2],
    is_connected: bool,
}

/// What the network can know of a machine.
#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Running,
    /// Its agent has erased the job, and taken a new key.
    Erased,
    Dead,
}

pub struct Network<'a> {
    scenario: &'a Scenario,
    rng: fastrand::Rng,
    pub now: Duration,
    pub sessions: Vec<Session>,
}

impl<'a> Network<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        Self { scenario, rng: fastrand::Rng::with_seed(scenario.seed), now: Duration::ZERO, sessions: Vec::new() }
    }

    /// `None` if the way is clear, and otherwise whether connections are reset.
    fn outage(&self, machines: [Machine; 2]) -> Option<bool> {
        let outages = self.scenario.outages.iter();
        let active = outages.filter(|outage| machines.contains(&outage.machine) && outage.during.contains(&self.now));
        active.map(|outage| outage.resets).max()
    }

    /// One attempt at a connection to a node that is in this condition.
    pub fn dial(&self, machines: [Machine; 2], server: Condition) -> Result<(), Loss> {
        let is_owner = matches!(machines[CLIENT], Machine::Command(_));
        match server {
            _ if self.outage(machines).is_some() => Err(Loss::Unreachable("no connection".into())),
            Condition::Running => Ok(()),
            Condition::Erased if is_owner => Err(Loss::Gone("its agent has erased the job".into())),
            Condition::Dead if is_owner && self.scenario.has_logins => Err(Loss::Gone("its agent has ended".into())),
            _ => Err(Loss::Unreachable("connection refused".into())),
        }
    }

    /// Begins a session, which connects as soon as it can. Returns its index.
    pub fn open(&mut self, machines: [Machine; 2]) -> usize {
        let detectors = [(); 2].map(|()| FailureDetector::new(self.scenario.times.patience));
        self.sessions.push(Session { machines, detectors, inboxes: Default::default(), is_connected: false });
        self.sessions.len() - 1
    }

    pub fn liveness(&self, session: usize, end: usize) -> &Liveness {
        self.sessions[session].detectors[end].liveness()
    }

    pub fn loss(&self, session: usize, end: usize) -> Option<Loss> {
        match self.liveness(session, end) {
            Liveness::Lost(loss) => Some(loss.clone()),
            _ => None,
        }
    }

    pub fn close(&mut self, session: usize, end: usize) {
        self.sessions[session].detectors[end].give_up(Loss::Closed("closed".into()));
    }

    pub fn send(&mut self, session: usize, from: usize, message: Message) {
        let delay = Duration::from_millis(self.rng.u64(0..=self.scenario.latency.as_millis() as u64));
        if self.loss(session, from).is_none() {
            self.sessions[session].inboxes[1 - from].push_back((self.now + delay, message));
        }
    }

    pub fn receive(&mut self, session: usize, end: usize) -> Option<Message> {
        let is_clear = self.outage(self.sessions[session].machines).is_none();
        let is_open = is_clear && self.sessions[session].is_connected && *self.liveness(session, end) == Liveness::Up;
        let inbox = &mut self.sessions[session].inboxes[end];
        inbox.pop_front_if(|(arrives, _)| is_open && *arrives <= self.now).map(|(_, message)| message)
    }

    /// Lets one [`TICK`] pass.
    pub fn advance(&mut self, condition: impl Fn(Machine) -> Condition) {
        self.now += TICK;
        for index in 0..self.sessions.len() {
            let conditions = self.sessions[index].machines.map(&condition);
            let is_over = [CLIENT, SERVER].map(|end| self.loss(index, end).is_some());
            if is_over != [true; 2] {
                self.advance_session(index, conditions, is_over);
            }
        }
    }

    fn advance_session(&mut self, index: usize, conditions: [Condition; 2], is_over: [bool; 2]) {
        let machines = self.sessions[index].machines;
        let outage = self.outage(machines);
        let attempt = self.dial(machines, conditions[SERVER]);
        let is_heartbeat = self.now.as_millis().is_multiple_of(HEARTBEAT.as_millis());
        let session = &mut self.sessions[index];

        let is_reset = outage == Some(true) || (outage.is_none() && conditions.contains(&Condition::Dead));
        let has_one_end_left = outage.is_some() && is_over.contains(&true);
        if session.is_connected && (is_reset || has_one_end_left) {
            session.is_connected = false;
            if is_reset {
                session.detectors.iter_mut().for_each(FailureDetector::disconnected);
            }
        } else if !session.is_connected && conditions[CLIENT] != Condition::Dead && !is_over[CLIENT] {
            match attempt {
                Ok(()) => session.is_connected = true,
                Err(loss) => session.detectors[CLIENT].failed_to_connect(loss),
            }
        }

        for end in [CLIENT, SERVER] {
            let detector = &mut session.detectors[end];
            if is_heartbeat {
                detector.tick();
            }
            if session.is_connected && outage.is_none() {
                detector.heard();
                // A farewell comes after all that was sent before it.
                if is_over[1 - end] && session.inboxes[end].is_empty() {
                    detector.give_up(Loss::Closed("the peer has closed the session".into()));
                }
            }
        }
    }
}
