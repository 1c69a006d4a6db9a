//! One of the owner's commands: the product's [`Driver`], with a stand-in for the launcher that carries out its steps.

use secmpi_node::driver::{Driver, Event, Exit, Reason, Step, Verb};
use secmpi_node::verdict::{Abort, ProgramKind, Report};
use secmpi_proto::control::Role;
use secmpi_proto::liveness::Loss;
use secmpi_proto::request::Refusal;
use secmpi_proto::status::{Outcome, Status};

use crate::network::{CLIENT, Condition, Message, Network};
use crate::scenario::Machine;

/// What all of the owner's commands share.
#[derive(Default)]
pub struct Disk {
    pub has_record: bool,
    /// In the record, once all is fetched.
    pub outcome: Option<Outcome>,
    /// The nodes whose files the owner has.
    pub fetched: Vec<usize>,
    /// Every receipt that was written, and whether its files were called settled.
    pub receipts: Vec<(Outcome, bool)>,
}

/// A node's answer to the request of the present step.
#[derive(Clone)]
enum Answer {
    NotAsked,
    Awaited,
    Given(Box<Status>),
    Refused(Refusal),
    Lost(Loss),
}

pub struct Command {
    pub verb: Verb,
    /// With each node, unless the first attempt at a connection failed.
    sessions: Vec<Result<usize, Loss>>,
    /// There is none until the nodes have answered a command that returns.
    driver: Option<Driver>,
    /// The step whose requests were sent.
    begun: Option<Step>,
    answers: Vec<Answer>,
    /// Replies that are still to come from each node for requests of earlier steps.
    stale_replies: Vec<usize>,
    is_watching: bool,
    pub is_killed: bool,
    pub exit: Option<Exit>,
}

impl Command {
    pub fn start(verb: Verb, machine: Machine, network: &mut Network, nodes: &[Condition]) -> Self {
        let mut sessions = Vec::new();
        for (node, &condition) in nodes.iter().enumerate() {
            let machines = [machine, Machine::Node(node)];
            sessions.push(network.dial(machines, condition).map(|()| network.open(machines)));
        }
        let mut command = Self {
            verb,
            sessions,
            driver: None,
            begun: None,
            answers: vec![Answer::NotAsked; nodes.len()],
            stale_replies: vec![0; nodes.len()],
            is_watching: false,
            is_killed: false,
            exit: None,
        };
        match verb {
            Verb::Run => command.driver = Some(Driver::launch(command.names(), ProgramKind::Mpirun)),
            _ => command.ask_all(network, || Message::Resume(Role::Driver)),
        }
        command
    }

    pub fn is_running(&self) -> bool {
        self.exit.is_none() && !self.is_killed
    }

    fn names(&self) -> Vec<String> {
        (0..self.sessions.len()).map(|node| format!("node{node}")).collect()
    }

    /// Ctrl-C, for a program that does not end by itself.
    pub fn interrupt(&mut self) {
        let Some(driver) = &mut self.driver else { return };
        match driver.step() {
            Step::Follow => driver.handle(Event::Abort(Abort { why: "the job was interrupted".into(), code: 130 })),
            _ => driver.handle(Event::Interrupted(130)),
        }
    }

    pub fn tick(&mut self, network: &mut Network, disk: &mut Disk) {
        if !self.is_running() {
            return;
        }
        let news = self.read_sessions(network);
        if self.driver.is_none() {
            return self.finish_returning(network, disk);
        }
        if self.is_watching {
            news.into_iter().for_each(|event| self.driver().handle(event));
        }
        let step = self.driver().step().clone();
        if self.begun.as_ref() != Some(&step) {
            self.begin(network, disk, &step);
            self.begun = Some(step);
        } else if let Some(event) = self.result_of(network, disk, step) {
            self.driver().handle(event);
        }
    }

    fn driver(&mut self) -> &mut Driver {
        self.driver.as_mut().expect("the command has reached its nodes")
    }

    fn loss(&self, network: &Network, node: usize) -> Option<Loss> {
        match &self.sessions[node] {
            Ok(session) => network.loss(*session, CLIENT),
            Err(loss) => Some(loss.clone()),
        }
    }

    fn tell(&self, network: &mut Network, node: usize, message: Message) {
        if let Ok(session) = self.sessions[node] {
            network.send(session, CLIENT, message);
        }
    }

    fn ask(&mut self, network: &mut Network, node: usize, message: Message) {
        self.tell(network, node, message);
        self.answers[node] = Answer::Awaited;
    }

    fn ask_all(&mut self, network: &mut Network, message: impl Fn() -> Message) {
        (0..self.sessions.len()).for_each(|node| self.ask(network, node, message()));
    }

    /// Collects replies, and returns all else that has happened.
    fn read_sessions(&mut self, network: &mut Network) -> Vec<Event> {
        let mut news = Vec::new();
        for node in 0..self.sessions.len() {
            while let Some(message) =
                self.sessions[node].clone().ok().and_then(|session| network.receive(session, CLIENT))
            {
                match message {
                    Message::Reply(_) if self.stale_replies[node] > 0 => self.stale_replies[node] -= 1,
                    Message::Reply(reply) => self.answers[node] = reply.map_or_else(Answer::Refused, Answer::Given),
                    Message::Changed(status) => news.push(Event::Status { node, status }),
                    Message::OutputEnded => news.push(Event::OutputEnded),
                    other => panic!("a node has sent {other:?}"),
                }
            }
            if let Some(loss) = self.loss(network, node) {
                if matches!(self.answers[node], Answer::Awaited) {
                    self.answers[node] = Answer::Lost(loss.clone());
                }
                news.push(Event::NodeLost { node, loss });
            }
        }
        news
    }

    fn has_all_answers(&self) -> bool {
        !self.answers.iter().any(|answer| matches!(answer, Answer::Awaited))
    }

    /// The answers of the nodes that were asked.
    fn reports(&self) -> Vec<Report> {
        let report = |answer: &Answer| match answer {
            Answer::NotAsked | Answer::Awaited => None,
            Answer::Given(status) => Some(Ok((**status).clone())),
            Answer::Refused(refusal) => Some(Err(Loss::Unreachable(refusal.to_string()))),
            Answer::Lost(loss) => Some(Err(loss.clone())),
        };
        self.answers.iter().filter_map(report).collect()
    }

    fn finish_returning(&mut self, network: &mut Network, disk: &Disk) {
        if !self.has_all_answers() {
            return;
        }
        let reports = self.reports();
        for (node, report) in reports.iter().enumerate() {
            if let Err(loss) = report {
                self.sessions[node].iter().for_each(|&session| network.close(session, CLIENT));
                self.sessions[node] = Err(loss.clone());
            }
        }
        if disk.outcome.is_none() && reports.iter().all(Result::is_err) {
            return self.leave(network, Exit { code: 1, is_kept: true, reason: Reason::Undecided });
        }
        if self.verb == Verb::Stop && disk.outcome.is_none() {
            (0..reports.len()).for_each(|node| self.tell(network, node, Message::Stop));
        }
        self.driver = Some(Driver::resume(self.verb, self.names(), ProgramKind::Mpirun, reports, disk.outcome.clone()));
    }

    fn begin(&mut self, network: &mut Network, disk: &mut Disk, step: &Step) {
        for (node, answer) in self.answers.iter_mut().enumerate() {
            // A node answers a `TakeTurn` that a `Finish` has overtaken only once, for both.
            let is_overtaken = matches!(self.begun, Some(Step::TakeTurn { .. }));
            self.stale_replies[node] += usize::from(matches!(answer, Answer::Awaited) && !is_overtaken);
            *answer = Answer::NotAsked;
        }
        let is_with_the_job = matches!(step, Step::Follow | Step::TakeTurn { .. } | Step::Finish { .. });
        if is_with_the_job && !self.is_watching {
            self.is_watching = true;
            (0..self.sessions.len()).for_each(|node| self.tell(network, node, Message::Watch));
        }
        match step {
            Step::Admit => self.ask_all(network, || Message::Claim),
            Step::Prepare => {
                disk.has_record = true;
                self.ask(network, 0, Message::Join);
            }
            Step::Start => self.ask(network, 0, Message::Run),
            Step::Follow | Step::AwaitOutput => {}
            Step::TakeTurn { node } => self.ask(network, *node, Message::TakeTurn),
            Step::Finish { failure } => self.ask_all(network, || Message::Finish(failure.clone())),
            Step::Deliver(_) => {
                for node in 0..self.sessions.len() {
                    if self.driver().reports()[node].is_ok() {
                        self.ask(network, node, Message::Fetch);
                    }
                }
            }
            Step::Erase(outcome) => self.erase(network, disk, outcome.clone()),
            Step::Abandon(abort) => {
                self.erase(network, disk, Outcome { exit_status: abort.code, ..Outcome::default() })
            }
            Step::Exit(exit) => {
                if !exit.is_kept && !matches!(exit.reason, Reason::EndedElsewhere(_)) {
                    disk.has_record = false;
                }
                self.leave(network, exit.clone());
            }
        }
    }

    fn erase(&mut self, network: &mut Network, disk: &mut Disk, outcome: Outcome) {
        self.ask_all(network, || Message::Erase(Some(outcome.clone())));
        disk.outcome = Some(outcome);
    }

    fn leave(&mut self, network: &mut Network, exit: Exit) {
        self.sessions.iter().flatten().for_each(|&session| network.close(session, CLIENT));
        self.exit = Some(exit);
    }

    /// The event that ends the present step, once all of its answers are there.
    fn result_of(&mut self, network: &mut Network, disk: &mut Disk, step: Step) -> Option<Event> {
        if !self.has_all_answers() {
            return None;
        }
        let mut reports = self.reports();
        let failure = reports.iter().find_map(|report| report.as_ref().err()).cloned();
        Some(match (step, failure) {
            (Step::Follow | Step::AwaitOutput | Step::Exit(_), _) => return None,
            (Step::Start, Some(loss)) if matches!(self.answers[0], Answer::Lost(_)) => {
                Event::NodeLost { node: 0, loss }
            }
            (Step::Admit | Step::Prepare | Step::Start | Step::Deliver(_), Some(loss)) => {
                Event::Failed(loss.to_string())
            }
            // The first node has its plan, and now the others get theirs.
            (Step::Prepare, None) if reports.len() < self.sessions.len() => {
                (1..self.sessions.len()).for_each(|node| self.ask(network, node, Message::Join));
                return None;
            }
            (Step::Admit | Step::Prepare | Step::Start, None) => Event::Succeeded,
            (Step::TakeTurn { .. }, _) => Event::Turn(Box::new(reports.remove(0))),
            (Step::Finish { .. }, _) => Event::Finished { reports, has_record: disk.has_record },
            (Step::Deliver(verdict), None) => {
                let has_answered = |node: &usize| matches!(self.answers[*node], Answer::Given(_));
                disk.fetched.extend((0..self.sessions.len()).filter(has_answered));
                disk.receipts.push((verdict.outcome.clone(), verdict.is_settled));
                Event::Delivered { outcome: verdict.outcome, is_in_doubt: false }
            }
            (Step::Erase(_) | Step::Abandon(_), _) => {
                Event::Erased(reports.into_iter().map(|report| report.map(drop)).collect())
            }
        })
    }
}
