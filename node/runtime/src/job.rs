//! One job on this node: its state machine, and all that lives as long as the job does.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use secmpi_node::output::OutputLog;
use secmpi_node::{Action, CommandId, Event, Observation};
use secmpi_proto::control::{Follow, Run};
use secmpi_proto::frame::send;
use secmpi_proto::plan::Plan;
use secmpi_proto::request::Refusal;
use secmpi_proto::status::{DrivenBy, Phase, Status};
use secmpi_proto::stdio::{LogEntry, Output};
use secmpi_session::{Connection, Pipe, Sessions};
use secmpi_wire::{JobId, PublicKey, Roster, SigningKey};
use tokio::io::AsyncWrite;
use tokio::sync::{Mutex, Notify, mpsc, oneshot, watch};
use tokio::time::Instant;

use crate::input::{Input, InputQueue};
use crate::tasks::Tasks;

/// Stands for this node where it looks at its own job. No command of an owner's has this ID.
const THIS_NODE: CommandId = CommandId(u64::MAX);

/// `L` is what the platform keeps for the job.
pub struct Job<L> {
    pub id: JobId,
    pub owner: PublicKey,
    /// This node's key, which serves this job alone.
    pub key: Arc<SigningKey>,
    pub local: L,
    claimed_at: Instant,
    /// Its receivers are woken whenever the owner may have something new to hear.
    machine: watch::Sender<secmpi_node::Job>,
    actions: mpsc::UnboundedSender<Action>,
    /// The machine has taken an event, so its deadline may have moved.
    pub(crate) deadline_changed: Notify,
    pub(crate) admission: OnceCell<Admission>,
    /// Held while the platform makes or removes the job's place.
    pub(crate) building: Mutex<()>,
    /// The owner's request to run the program, until the state machine says to start it.
    pub(crate) pending_start: Cell<Option<PendingStart>>,
    pub(crate) output: watch::Sender<OutputLog>,
    pub(crate) input: OnceCell<InputQueue>,
    pub(crate) commands: RefCell<HashMap<CommandId, Connection>>,
    /// By the other node's index. The first node has one to each of the others, and they have one to it.
    pub(crate) links: RefCell<BTreeMap<usize, Connection>>,
    /// The sessions that other nodes have begun.
    pub(crate) peer_sessions: Sessions,
    /// Every session with another node, whoever began it.
    pub(crate) peer_pipes: RefCell<Vec<Pipe>>,
    pub(crate) tasks: Tasks,
}

/// What a node knows once it has found itself on the job's roster.
pub struct Admission {
    pub plan: Plan,
    pub roster: Roster,
    /// This node's index in the roster.
    pub node: usize,
}

impl Admission {
    pub fn name(&self, node: usize) -> &str {
        &self.roster.nodes[node].name
    }

    pub fn own_name(&self) -> &str {
        self.name(self.node)
    }
}

pub(crate) struct PendingStart {
    pub request: Run,
    pub input: Input,
    pub started: oneshot::Sender<Result<()>>,
}

/// Who has claimed a job, and on which terms.
pub(crate) struct Claim {
    pub id: JobId,
    pub owner: PublicKey,
    pub key: Arc<SigningKey>,
    pub command: CommandId,
    pub output_limit: usize,
}

impl<L: 'static> Job<L> {
    /// Also returns the actions that the state machine will ask for.
    pub(crate) fn new(claim: Claim, local: L) -> (Rc<Self>, mpsc::UnboundedReceiver<Action>) {
        let (actions, action_queue) = mpsc::unbounded_channel();
        let job = Self {
            id: claim.id,
            owner: claim.owner,
            key: claim.key,
            local,
            claimed_at: Instant::now(),
            machine: watch::Sender::new(secmpi_node::Job::new(claim.command)),
            actions,
            deadline_changed: Notify::new(),
            admission: OnceCell::new(),
            building: Mutex::default(),
            pending_start: Cell::new(None),
            output: watch::Sender::new(OutputLog::new(claim.output_limit as u64)),
            input: OnceCell::new(),
            commands: RefCell::default(),
            links: RefCell::default(),
            peer_sessions: Sessions::default(),
            peer_pipes: RefCell::default(),
            tasks: Tasks::default(),
        };
        (Rc::new(job), action_queue)
    }

    /// Passes an event to the state machine.
    pub fn handle(&self, event: Event) {
        // Thousands of ranks may start and end, and no command waits for that.
        let is_routine = matches!(event, Event::Rank(_) | Event::Observed(Observation::Blocked(_)));
        self.update(is_routine, |machine, now| machine.handle(now, event));
    }

    /// Passes a request that the state machine may refuse.
    pub(crate) fn ask(
        &self,
        request: impl FnOnce(&mut secmpi_node::Job, Duration) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let mut answer = Ok(());
        self.update(false, |machine, now| answer = request(machine, now));
        answer
    }

    fn update(&self, is_routine: bool, change: impl FnOnce(&mut secmpi_node::Job, Duration)) {
        self.machine.send_if_modified(|machine| {
            let before = machine.state_name();
            change(machine, self.claimed_at.elapsed());
            let has_moved = machine.state_name() != before;
            if has_moved {
                tracing::info!("the job is {}", machine.state_name());
            }
            while let Some(action) = machine.next_action() {
                // The queue closes only after the last action, which is to erase the job.
                let _ = self.actions.send(action);
            }
            has_moved || !is_routine
        });
        self.deadline_changed.notify_one();
    }

    /// Ends the job, unless it is already ending.
    pub fn fail(&self, why: String) {
        self.handle(Event::Failed(why));
    }

    pub fn observe(&self, observation: Observation) {
        self.handle(Event::Observed(observation));
    }

    /// Runs a task until the job is erased, and logs its error under `name`.
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = Result<()>> + 'static) {
        self.tasks.spawn(name, task);
    }

    pub fn phase(&self) -> Phase {
        self.machine.borrow().phase()
    }

    /// Waits until the job has come to `phase`, or beyond.
    pub async fn until(&self, phase: Phase) {
        self.wait_for(|machine| machine.phase() >= phase).await;
    }

    /// Waits until the job has started, which it may never do.
    pub async fn until_started(&self) {
        self.wait_for(secmpi_node::Job::was_started).await;
    }

    /// Waits until the job's results are to be sealed, which they may never be.
    pub async fn until_sealing(&self) {
        self.wait_for(secmpi_node::Job::must_seal).await;
    }

    pub(crate) async fn wait_for(&self, condition: impl FnMut(&secmpi_node::Job) -> bool) {
        self.changes().wait_for(condition).await.expect("the job holds the sender");
    }

    pub(crate) fn changes(&self) -> watch::Receiver<secmpi_node::Job> {
        self.machine.subscribe()
    }

    pub(crate) fn machine(&self) -> watch::Ref<'_, secmpi_node::Job> {
        self.machine.borrow()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.machine().deadline().map(|deadline| self.claimed_at + deadline)
    }

    /// Refuses once the job may start no more processes.
    pub fn ensure_not_over(&self) -> Result<(), Refusal> {
        self.machine().ensure_not_over()
    }

    /// Counts a command of `secmpi exec`, or refuses it.
    pub fn admit_exec(&self) -> Result<(), Refusal> {
        self.ask(|machine, _| machine.exec())
    }

    pub fn admission(&self) -> Result<&Admission, Refusal> {
        self.admission.get().ok_or(Refusal::NoRoster)
    }

    pub fn link(&self, node: usize) -> Option<Connection> {
        self.links.borrow().get(&node).cloned()
    }

    /// The session of the command that drives the job, if the node hears one.
    pub fn driver(&self) -> Option<Connection> {
        let driver = self.machine().driver()?;
        self.commands.borrow().get(&driver).cloned()
    }

    /// Keeps a piece of the program's output, as soon as there is room for it. [`Output::Exit`] is the last.
    pub async fn write_output(&self, piece: Output) {
        let entry = match piece {
            Output::Stdout(data) => LogEntry::Stdout(data),
            Output::Stderr(data) => LogEntry::Stderr(data),
            Output::Exit(_) => return self.output.send_modify(OutputLog::complete),
        };
        let mut output_changes = self.output.subscribe();
        let mut driver_changes = self.changes();
        while !self.output.borrow().has_room(self.machine().driver()) {
            tokio::select! {
                _ = output_changes.changed() => {}
                _ = driver_changes.changed() => {}
            }
        }
        self.output.send_modify(|log| log.push(entry));
    }

    /// Writes what an owner who returned now would be sent of a finished program's output.
    pub async fn copy_output(&self, to: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
        let mut cursor = None;
        self.output.send_modify(|log| {
            log.take_the_rest();
            cursor = Some(log.add_reader(THIS_NODE, Follow::Unshown));
        });
        let mut cursor = cursor.expect("the closure has run");
        let mut changes = self.output.subscribe();
        loop {
            let next = changes.borrow_and_update().read(&mut cursor);
            match next {
                None => changes.changed().await?,
                Some(LogEntry::End) => return Ok(send(to, &LogEntry::End).await?),
                Some(entry) => send(to, &entry).await?,
            }
        }
    }

    /// The status for an owner who comes after this node has left, without what the platform measures.
    pub fn last_status(&self) -> Status {
        Status { driven_by: DrivenBy::Nobody, ..self.status(THIS_NODE) }
    }

    /// The status without what the platform measures.
    pub(crate) fn status(&self, viewer: CommandId) -> Status {
        Status {
            waits_for_reader: self.output.borrow().is_full(),
            has_open_input: self.input.get().is_some_and(InputQueue::is_open),
            ..self.machine().status(self.claimed_at.elapsed(), viewer)
        }
    }
}
