//! The driver's steps from `Follow` to `AwaitOutput`: staying with a job until its processes have ended.

use std::future::pending;
use std::io::{ErrorKind, IsTerminal};
use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use secmpi_attest::Verifier;
use secmpi_node::driver::{Driver, Event, Step};
use secmpi_node::verdict::Abort;
use secmpi_proto::control::{Finish, Follow, Resize, Signal, Stop, TakeTurn};
use secmpi_proto::liveness::Loss;
use secmpi_proto::status::status_of_signal;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep, timeout_at};

use super::output::{self, OutputError};
use super::reach::Job;
use super::reports::Reports;
use super::signals::Signals;
use super::{attesting, input};
use crate::console::{self, RawMode};

/// How long the program gets to end by itself after Ctrl-C.
const INTERRUPT_LIMIT: Duration = Duration::from_secs(10);
/// If a `SIGTERM` was for every process of the job, the nodes have reported it within this time.
const STOP_REPORT_LIMIT: Duration = Duration::from_secs(1);

/// What this command is to the job's program.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Relation {
    /// It stands for mpirun, so its input and its signals are the program's.
    Launcher,
    /// It has returned to the job, and may take the place of a terminal that is gone.
    Returned { takes_input: bool },
}

impl Relation {
    fn takes_input(self) -> bool {
        self != Self::Returned { takes_input: false }
    }
}

/// Returns when the driver has come to another step than these.
pub(super) async fn follow(
    job: &Job,
    driver: &mut Driver,
    relation: Relation,
    verifier: &Verifier,
    signals: &mut Signals,
) {
    let has_terminal = relation.takes_input() && job.record.has_terminal && std::io::stdin().is_terminal();
    let _raw_mode = has_terminal.then(RawMode::enter);
    let reports = Reports::new(job);
    let (sender, mut events) = unbounded_channel();
    let mut sources = pin!(gather_events(job, &reports, relation, sender));
    let mut attestation = pin!(attesting::keep_attesting(job, verifier));
    let mut is_attesting = true;

    while matches!(driver.step(), Step::Follow | Step::TakeTurn { .. } | Step::Finish { .. } | Step::AwaitOutput) {
        let step = driver.step().clone();
        tracing::debug!("next step: {step}");
        let mut request = pin!(carry_out(job, &step));
        let mut signal = pin!(await_signal(job, &step, relation, &reports, signals));
        let mut has_signalled = false;
        while *driver.step() == step {
            let event = tokio::select! {
                biased;
                Some(event) = events.recv() => event,
                event = &mut request => event,
                (node, why) = &mut attestation, if is_attesting => {
                    is_attesting = false;
                    let loss = attesting::distrust(job, node, &why, driver.is_driving());
                    Event::NodeLost { node, loss }
                }
                event = &mut signal, if !has_signalled => {
                    has_signalled = true;
                    event
                }
                never = &mut sources => never,
            };
            driver.handle(event);
        }
    }
    for (node, report) in driver.reports().iter().enumerate() {
        report.iter().for_each(|status| reports.show_faults(node, status));
    }
}

/// Makes the request that a step stands for. Its event always ends the step.
async fn carry_out(job: &Job, step: &Step) -> Event {
    match step {
        &Step::TakeTurn { node } => {
            let report = job.call(node, TakeTurn).await.map_err(|error| job.loss_after(node, error));
            Event::Turn(Box::new(report))
        }
        Step::Finish { failure } => {
            let gone = Vec::from_iter(job.nodes().filter(|&node| matches!(job.link(node), Err(Loss::Gone(_)))));
            let reports = job.call_all(|| Finish { failure: failure.clone(), gone: gone.clone() }).await;
            Event::Finished { reports, has_record: job.record.is_saved() }
        }
        _ => pending().await,
    }
}

/// Shows the output, carries the input and watches the nodes, through all of the steps. This never returns.
async fn gather_events(job: &Job, reports: &Reports, relation: Relation, events: UnboundedSender<Event>) -> Event {
    let emit = |event| events.send(event).expect("the receiver outlives this future");
    let watch = async |node| {
        let loss = reports.watch(job, node, |status| emit(Event::Status { node, status: Box::new(status) })).await;
        emit(Event::NodeLost { node, loss });
    };
    let show_output = async { emit(after_output(output::show(job, Follow::Unshown).await)) };
    let carry_input = async {
        // A lost node is reported by its watcher.
        if relation.takes_input()
            && let Err(error) = input::carry(job).await
            && job.link(0).is_ok()
        {
            emit(Event::Abort(Abort::failure(format!("{error:#}"))));
        }
    };
    tokio::join!(join_all(job.nodes().map(watch)), show_output, carry_input);
    pending().await
}

pub(super) fn after_output(result: Result<(), OutputError>) -> Event {
    match result {
        Ok(()) => Event::OutputEnded,
        Err(OutputError::FirstNodeLost(loss)) => Event::NodeLost { node: 0, loss },
        // As with any command in a pipeline, a reader that leaves has had what it wanted.
        Err(OutputError::Write(error)) if error.kind() == ErrorKind::BrokenPipe => Event::OutputUnwanted(Abort {
            why: "the reader of the program's output has left".into(),
            code: status_of_signal(libc::SIGPIPE),
        }),
        Err(error) => Event::Failed(error.to_string()),
    }
}

/// Returns when a signal makes the command leave, or ends the job.
async fn await_signal(job: &Job, step: &Step, relation: Relation, reports: &Reports, signals: &mut Signals) -> Event {
    match (step, relation) {
        (Step::Follow, Relation::Launcher) => pass_signals(job, signals).await,
        (Step::Follow | Step::TakeTurn { .. }, Relation::Returned { .. }) => loop {
            let number = signals.next().await;
            if pass_harmless_signal(job, number, relation) {
                continue;
            }
            if number == libc::SIGTERM {
                // If a scheduler is ending the whole job, fetching is the thing to do with the time that is left.
                sleep(STOP_REPORT_LIMIT).await;
                if reports.is_stopping() {
                    continue;
                }
            }
            return Event::Interrupted(status_of_signal(number));
        },
        _ => Event::Interrupted(signals.interruption_but_sigterm().await),
    }
}

/// Passes signals on as mpirun would. Returns after a hang-up, or when the program has outlasted an interrupt.
async fn pass_signals(job: &Job, signals: &mut Signals) -> Event {
    let mut first_interrupt = None;
    loop {
        let number = match first_interrupt {
            None => signals.next().await,
            Some((interrupt, deadline)) => match timeout_at(deadline, signals.next()).await {
                Ok(number) => number,
                Err(_) => {
                    let why = "the job was interrupted".into();
                    return Event::Abort(Abort { why, code: status_of_signal(interrupt) });
                }
            },
        };
        match number {
            _ if pass_harmless_signal(job, number, Relation::Launcher) => {}
            libc::SIGTERM => job.tell_all(|| Stop),
            libc::SIGINT | libc::SIGQUIT => {
                job.tell(0, Signal(number));
                first_interrupt.get_or_insert((number, Instant::now() + INTERRUPT_LIMIT));
            }
            _ => return Event::Interrupted(status_of_signal(number)),
        }
    }
}

/// Returns whether this is a signal that ends nothing.
fn pass_harmless_signal(job: &Job, number: i32, relation: Relation) -> bool {
    match number {
        libc::SIGUSR1 | libc::SIGUSR2 => job.tell(0, Signal(number)),
        libc::SIGWINCH => {
            let is_programs_terminal = relation.takes_input() && job.record.has_terminal;
            if let Some(size) = console::window_size().filter(|_| is_programs_terminal) {
                job.tell(0, Resize(size));
            }
        }
        _ => return false,
    }
    true
}
