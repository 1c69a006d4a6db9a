//! The part of one of the owner's commands in a job: `secmpi run`, `shell`, `attach` or `stop`.
//!
//! ```text
//! Admit ─► Prepare ─► Start ─► Follow ─► TakeTurn ─► Finish ─► Deliver ─► Erase ─► Exit
//!   └─────────┴─────────┴─► Abandon ─► Exit
//! ```
//!
//! A command that returns to a job begins at `Follow`. Only `Finish` leads to a verdict, and only `Erase` and
//! `Abandon` take anything from a node. From every other step the command may exit and leave the job as it is.

use std::fmt;

use secmpi_proto::liveness::Loss;
use secmpi_proto::status::{DrivenBy, Outcome, Phase, Status};

use crate::verdict::{Abort, ProgramKind, Report, Verdict, judge};

/// What the command is doing. It goes on with that until an [`Event`] changes the step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Claim and attest every node. Ends with [`Event::Succeeded`] or [`Event::Failed`].
    Admit,
    /// Save the record, and send the plan and the staged files. Ends like `Admit`.
    Prepare,
    /// Have the first node start the program. Ends like `Admit`, or with [`Event::NodeLost`].
    Start,
    /// Show the output, and pass on what the nodes report. Both go on until `Deliver`.
    Follow,
    /// Wait until this node names the command as the job's driver. Ends with [`Event::Turn`].
    TakeTurn {
        node: usize,
    },
    /// Have every node end its processes. Ends with [`Event::Finished`].
    Finish {
        failure: Option<String>,
    },
    /// Wait for the rest of the output.
    AwaitOutput,
    /// Fetch the results and write the receipt. Ends with [`Event::Delivered`] or [`Event::Failed`].
    Deliver(Verdict),
    /// Save the outcome in the record, and have every node erase the job. Ends with [`Event::Erased`].
    Erase(Outcome),
    /// The same, for a job whose program never started.
    Abandon(Abort),
    Exit(Exit),
}

/// For the log.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Admit => write!(f, "admit the nodes"),
            Self::Prepare => write!(f, "prepare the nodes"),
            Self::Start => write!(f, "start the program"),
            Self::Follow => write!(f, "follow the job"),
            Self::TakeTurn { node } => write!(f, "wait until node {node} names this command as the driver"),
            Self::Finish { .. } => write!(f, "end the job's processes"),
            Self::AwaitOutput => write!(f, "wait for the rest of the output"),
            Self::Deliver(_) => write!(f, "fetch the results"),
            Self::Erase(_) => write!(f, "erase the job"),
            Self::Abandon(_) => write!(f, "erase the job, which has not started"),
            Self::Exit(_) => write!(f, "exit"),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Event {
    Succeeded,
    /// The step has failed, for this reason.
    Failed(String),
    /// The user wants the command to exit with this status.
    Interrupted(u8),
    /// The command has found that the job cannot go on.
    Abort(Abort),
    Status {
        node: usize,
        status: Box<Status>,
    },
    NodeLost {
        node: usize,
        loss: Loss,
    },
    /// All of the output is shown.
    OutputEnded,
    /// The reader of the output has left, and will take no more.
    OutputUnwanted(Abort),
    Turn(Box<Report>),
    Finished {
        reports: Vec<Report>,
        /// False if another command has removed the job's record meanwhile.
        has_record: bool,
    },
    Delivered {
        outcome: Outcome,
        /// Something that was asked for did not come, and the nodes have other files that may be it.
        is_in_doubt: bool,
    },
    /// Each node's answer.
    Erased(Vec<Result<(), Loss>>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exit {
    pub code: u8,
    /// Whether a node may still hold the job. If none does, its record is removed.
    pub is_kept: bool,
    pub reason: Reason,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    /// This command has fetched the results.
    Delivered {
        outcome: Outcome,
        is_in_doubt: bool,
    },
    /// Another command has erased the job: with this outcome, or because the job was given up.
    EndedElsewhere(Option<Outcome>),
    Abandoned(Abort),
    /// There is no verdict while a node is out of reach.
    Undecided,
    /// The command leaves the job as it is, for this reason or at the user's wish.
    Left(Option<String>),
}

/// Which command this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// It has started the job, and stands for mpirun. `secmpi shell` is the same.
    Run,
    Attach,
    /// It tells every node to stop before it takes its first step.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OutputState {
    Flowing,
    /// It is all shown, or nobody wants it.
    Done,
}

pub struct Driver {
    step: Step,
    names: Vec<String>,
    program: ProgramKind,
    verb: Verb,
    /// The last that is known of each node.
    reports: Vec<Report>,
    /// A node that is lost now had said that another command drives the job.
    knows_another_driver: bool,
    output: OutputState,
    abort: Option<Abort>,
    /// What a node reported once another command had erased the job.
    ended_elsewhere: Option<Option<Outcome>>,
}

impl Driver {
    /// For `secmpi run` and `secmpi shell`.
    pub fn launch(names: Vec<String>, program: ProgramKind) -> Self {
        Self {
            step: Step::Admit,
            reports: vec![Ok(Status::default()); names.len()],
            names,
            program,
            verb: Verb::Run,
            knows_another_driver: false,
            output: OutputState::Flowing,
            abort: None,
            ended_elsewhere: None,
        }
    }

    /// For a command that has returned to a job, and got these reports. `outcome` is in the job's record if an earlier
    /// command has fetched all, and could not erase the job.
    pub fn resume(
        verb: Verb,
        names: Vec<String>,
        program: ProgramKind,
        reports: Vec<Report>,
        outcome: Option<Outcome>,
    ) -> Self {
        let mut driver = Self { step: Step::Follow, verb, reports, ..Self::launch(names, program) };
        match outcome {
            Some(outcome) => driver.step = Step::Erase(outcome),
            None => driver.advance(),
        }
        driver
    }

    /// For a command that has returned to a job which never started, and which an earlier command could not erase.
    pub fn resume_abandoning(verb: Verb, names: Vec<String>, reports: Vec<Report>, abort: Abort) -> Self {
        Self { step: Step::Abandon(abort), verb, reports, ..Self::launch(names, ProgramKind::Shell) }
    }

    /// The job is over, and these are its nodes' last reports, read from what they have sealed. Whatever was lost or
    /// left before counts no longer. The command shows the rest of the output, and goes on from `Deliver`.
    pub fn continue_from_sealed(&mut self, reports: Vec<Report>) {
        self.reports = reports;
        self.ended_elsewhere = None;
        self.output = OutputState::Flowing;
        self.step = Step::AwaitOutput;
        self.advance();
    }

    pub fn step(&self) -> &Step {
        &self.step
    }

    /// The last that is known of each node. From `Deliver` on, these are their final reports.
    pub fn reports(&self) -> &[Report] {
        &self.reports
    }

    /// Whether the command may end the job for what it has found. One that only watches another's job may not.
    pub fn is_driving(&self) -> bool {
        self.verb == Verb::Run || !self.is_another_driving()
    }

    fn is_another_driving(&self) -> bool {
        match self.reports.iter().flatten().next() {
            Some(status) => status.driven_by == DrivenBy::Another,
            None => self.knows_another_driver,
        }
    }

    pub fn handle(&mut self, event: Event) {
        match (self.step.clone(), event) {
            (Step::Exit(_), _) => {}

            (Step::Admit, Event::Succeeded) => self.step = Step::Prepare,
            (Step::Prepare, Event::Succeeded) => self.step = Step::Start,
            (Step::Start, Event::Succeeded) => self.step = Step::Follow,
            (Step::Admit | Step::Prepare | Step::Start, Event::Failed(why)) => {
                self.step = Step::Abandon(Abort::failure(why));
            }
            (Step::Admit | Step::Prepare, Event::Interrupted(code)) => {
                self.step = Step::Abandon(Abort { why: "the job was interrupted".into(), code });
            }
            // Without an answer, the program may be running.
            (Step::Start, Event::NodeLost { node, loss }) => {
                self.step = Step::Follow;
                self.lose(node, loss);
            }

            (Step::Erase(outcome), Event::Erased(replies)) => {
                self.exit_after_erasing(
                    outcome.exit_status,
                    Reason::Delivered { outcome, is_in_doubt: false },
                    replies,
                );
            }
            (Step::Abandon(abort), Event::Erased(replies)) => {
                self.exit_after_erasing(abort.code, Reason::Abandoned(abort), replies);
            }
            (Step::Erase(outcome), Event::Interrupted(_)) => {
                self.exit(outcome.exit_status, true, Reason::Delivered { outcome, is_in_doubt: false });
            }
            (_, Event::Interrupted(code)) => self.exit(code, true, Reason::Left(None)),

            (Step::Deliver(_), Event::Delivered { outcome, is_in_doubt }) => self.delivered(outcome, is_in_doubt),
            (Step::Deliver(verdict), Event::Failed(why)) => {
                self.exit(verdict.outcome.exit_status.max(1), true, Reason::Left(Some(why)));
            }
            (Step::Deliver(_) | Step::Erase(_) | Step::Abandon(_), _) => {}

            (_, Event::Failed(why)) => self.exit(1, true, Reason::Left(Some(why))),
            (_, Event::OutputEnded) => self.output = OutputState::Done,
            (_, Event::OutputUnwanted(abort)) if self.verb == Verb::Run => {
                self.output = OutputState::Done;
                self.abort.get_or_insert(abort);
            }
            (_, Event::OutputUnwanted(abort)) => self.exit(abort.code, true, Reason::Left(None)),
            (Step::Follow | Step::TakeTurn { .. }, Event::Abort(abort)) => _ = self.abort.get_or_insert(abort),
            // The final reports stand. Only a lost first node still matters, since its output will not come.
            (Step::AwaitOutput, Event::NodeLost { node: 0, loss }) => self.lose(0, loss),
            (Step::AwaitOutput, _) => {}
            (_, Event::Status { node, status }) => self.update(node, Ok(*status)),
            (_, Event::NodeLost { node, loss }) => self.lose(node, loss),
            (Step::TakeTurn { node }, Event::Turn(report)) => self.turn_answered(node, *report),
            (Step::Finish { .. }, Event::Finished { reports, has_record }) => self.finished(reports, has_record),
            _ => {}
        }
        self.advance();
    }

    fn update(&mut self, node: usize, report: Report) {
        match report {
            Ok(status) if status.phase == Phase::Erased => {
                self.ended_elsewhere.get_or_insert(status.outcome);
            }
            // A node that is lost stays lost, whatever was still on its way.
            Ok(_) if self.reports[node].is_err() => {}
            Ok(status) => self.reports[node] = Ok(status),
            Err(loss) => self.lose(node, loss),
        }
    }

    fn lose(&mut self, node: usize, loss: Loss) {
        self.knows_another_driver = self.is_another_driving();
        if self.reports[node].is_ok() {
            self.reports[node] = Err(loss);
        }
    }

    fn turn_answered(&mut self, node: usize, report: Report) {
        let is_granted = report.as_ref().is_ok_and(|status| status.phase != Phase::Erased);
        self.update(node, report);
        if is_granted {
            self.finish();
        }
    }

    fn finish(&mut self) {
        self.step = Step::Finish { failure: self.abort.as_ref().map(|abort| abort.why.clone()) };
    }

    fn finished(&mut self, reports: Vec<Report>, has_record: bool) {
        for (node, report) in reports.into_iter().enumerate() {
            self.update(node, report);
        }
        if !has_record {
            self.ended_elsewhere.get_or_insert(None);
        }
        self.step = Step::AwaitOutput;
    }

    fn delivered(&mut self, outcome: Outcome, is_in_doubt: bool) {
        let may_hold_more = self.reports.iter().any(|report| report.as_ref().is_err_and(Loss::may_hold_results));
        if may_hold_more || is_in_doubt {
            self.exit(outcome.exit_status, true, Reason::Delivered { outcome, is_in_doubt });
        } else {
            self.step = Step::Erase(outcome);
        }
    }

    /// Takes the steps that follow from what is known, rather than from one event.
    fn advance(&mut self) {
        let is_with_the_job =
            matches!(self.step, Step::Follow | Step::TakeTurn { .. } | Step::Finish { .. } | Step::AwaitOutput);
        if !is_with_the_job {
            return;
        }
        let is_output_over = self.output == OutputState::Done || self.reports[0].is_err();
        if let Some(outcome) = self.ended_elsewhere.clone() {
            if is_output_over {
                let code = outcome.as_ref().map_or(1, |outcome| outcome.exit_status);
                self.exit(code, false, Reason::EndedElsewhere(outcome));
            }
            return;
        }
        if self.abort.is_none() && self.step == Step::Follow {
            self.abort = self.fatal_loss();
        }
        match self.step {
            Step::Follow => self.follow(),
            Step::TakeTurn { node } if self.reports[node].is_err() || self.may_abort_at_once() => self.take_turn(),
            Step::AwaitOutput if is_output_over => self.settle(),
            _ => {}
        }
    }

    fn fatal_loss(&self) -> Option<Abort> {
        self.names.iter().zip(&self.reports).find_map(|(name, report)| {
            let loss = report.as_ref().err().filter(|loss| loss.fails_the_job())?;
            Some(Abort::failure(loss.describe(name)))
        })
    }

    fn follow(&mut self) {
        let has_failed = self.abort.is_some() || self.reports.iter().flatten().any(|status| status.failure.is_some());
        match &self.reports[0] {
            _ if has_failed || self.output == OutputState::Done => self.take_turn(),
            // The command that was starting the job may be dead, or may come back after an outage.
            Ok(first) if self.verb == Verb::Attach && !first.was_started && first.driven_by == DrivenBy::You => {
                let why =
                    "the job has not started, and its nodes have lost contact with the command that was starting it";
                self.exit(1, true, Reason::Left(Some(why.into())));
            }
            Ok(_) => {}
            // Only this command has lost the first node. The job may be working well.
            Err(loss) => self.exit(1, true, Reason::Left(Some(format!("{}: {loss}", self.names[0])))),
        }
    }

    /// The command that started the job need not wait for a silent node before it ends the job on the others.
    fn may_abort_at_once(&self) -> bool {
        self.verb == Verb::Run && self.abort.is_some()
    }

    /// Every command asks the first node that it can reach, so that those that reach the same nodes agree.
    fn take_turn(&mut self) {
        match self.reports.iter().position(Result::is_ok) {
            _ if self.may_abort_at_once() => self.finish(),
            Some(node) => self.step = Step::TakeTurn { node },
            None if self.is_driving() => self.finish(),
            None => self.exit(1, true, Reason::Undecided),
        }
    }

    fn settle(&mut self) {
        match judge(&self.names, &self.reports, self.program, self.abort.as_ref()) {
            Some(verdict) => self.step = Step::Deliver(verdict),
            None => self.exit(1, true, Reason::Undecided),
        }
    }

    fn exit_after_erasing(&mut self, code: u8, reason: Reason, replies: Vec<Result<(), Loss>>) {
        let to_report = |reply: Result<(), Loss>| match reply {
            Err(loss) if loss.may_hold_results() => Err(loss),
            _ => Ok(Status { phase: Phase::Erased, ..Status::default() }),
        };
        self.reports = replies.into_iter().map(to_report).collect();
        let is_kept = self.reports.iter().any(Result::is_err);
        self.exit(code, is_kept, reason);
    }

    fn exit(&mut self, code: u8, is_kept: bool, reason: Reason) {
        self.step = Step::Exit(Exit { code, is_kept, reason });
    }
}
