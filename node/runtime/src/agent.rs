//! The agent's one job, and its key.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use secmpi_node::{CommandId, Event};
use secmpi_proto::request::Refusal;
use secmpi_proto::status::Phase;
use secmpi_session::Sessions;
use secmpi_wire::{JobId, PublicKey, SigningKey};
use tokio::sync::watch;

use crate::actions;
use crate::job::{Claim, Job};
use crate::log::AgentLog;
use crate::platform::Platform;
use crate::tasks::spawn_logged;

pub struct Agent<P: Platform> {
    pub platform: Rc<P>,
    pub(crate) owners: Vec<PublicKey>,
    pub(crate) owner_sessions: Sessions,
    pub(crate) log: AgentLog,
    /// The key of the present job, or of the next: a handshake comes before the job is known.
    key: RefCell<Arc<SigningKey>>,
    job: RefCell<Option<Rc<Job<P::Local>>>>,
    usage: watch::Sender<Usage>,
    next_command: Cell<u64>,
}

#[derive(Default)]
struct Usage {
    has_job: bool,
    owners_up: usize,
    was_visited: bool,
}

/// An owner, as one of its sessions has proved it.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub command: CommandId,
    pub owner: PublicKey,
    /// The key that the agent proved in this session.
    pub node_key: PublicKey,
}

impl<P: Platform> Agent<P> {
    pub fn new(platform: P, owners: Vec<PublicKey>, log: AgentLog) -> Result<Rc<Self>> {
        Ok(Rc::new(Self {
            platform: Rc::new(platform),
            owners,
            owner_sessions: Sessions::default(),
            log,
            key: RefCell::new(Arc::new(SigningKey::generate()?)),
            job: RefCell::new(None),
            usage: watch::Sender::default(),
            next_command: Cell::new(0),
        }))
    }

    pub fn key(&self) -> Arc<SigningKey> {
        self.key.borrow().clone()
    }

    pub fn job(&self) -> Option<Rc<Job<P::Local>>> {
        self.job.borrow().clone()
    }

    /// Waits until an owner has begun a session.
    pub async fn until_visited(&self) {
        self.wait_for(|usage| usage.was_visited).await;
    }

    /// Waits until there is no job, and no owner is heard.
    pub async fn until_unused(&self) {
        self.wait_for(|usage| !usage.has_job && usage.owners_up == 0).await;
    }

    async fn wait_for(&self, condition: impl FnMut(&Usage) -> bool) {
        self.usage.subscribe().wait_for(condition).await.expect("the agent holds the sender");
    }

    /// Names a new session of an owner's, and counts it as heard.
    pub(crate) fn new_command(&self) -> CommandId {
        self.count_owner(true);
        CommandId(self.next_command.replace(self.next_command.get() + 1))
    }

    /// An owner's session has come up, or has ceased to be up.
    pub(crate) fn count_owner(&self, is_up: bool) {
        self.usage.send_modify(|usage| {
            usage.was_visited = true;
            usage.owners_up = if is_up { usage.owners_up + 1 } else { usage.owners_up - 1 };
        });
    }

    /// Refuses unless the node is idle, or holds this very job for this very owner.
    pub(crate) fn ensure_free_for(&self, id: JobId, caller: Caller) -> Result<(), Refusal> {
        match self.job() {
            Some(job) if job.owner != caller.owner => Err(Refusal::BusyForAnotherOwner),
            Some(job) if job.id != id => Err(Refusal::Busy(job.id)),
            _ if self.key().public() != caller.node_key => Err(Refusal::KeyRetired),
            _ => Ok(()),
        }
    }

    /// Frees the node of a claim whose command has fallen silent before it sent anything. Returns whether it did.
    pub(crate) async fn release_unused_claim(&self) -> bool {
        let Some(job) = self.job().filter(|job| job.machine().is_unused_claim()) else { return false };
        job.handle(Event::Erase(None));
        self.until_erased(&job).await;
        true
    }

    pub(crate) fn claim(self: &Rc<Self>, id: JobId, caller: Caller, local: P::Local) -> Result<Rc<Job<P::Local>>> {
        self.ensure_free_for(id, caller)?;
        if self.job().is_some() {
            return Err(Refusal::AlreadyClaimed.into());
        }
        let next_key = Arc::new(SigningKey::generate()?);
        self.log.clear();
        tracing::info!(job = %format_args!("{id:.8}"), version = env!("CARGO_PKG_VERSION"), "the node is claimed");

        let Caller { command, owner, .. } = caller;
        let claim = Claim { id, owner, key: self.key(), command, output_limit: P::BUFFER_LIMIT };
        let (job, actions) = Job::new(claim, local);
        self.job.replace(Some(job.clone()));
        self.usage.send_modify(|usage| usage.has_job = true);

        let agent = self.clone();
        let held = job.clone();
        spawn_logged("job", async move {
            actions::run(agent.platform.clone(), held, actions).await;
            agent.become_idle(next_key);
            Ok(())
        });
        Ok(job)
    }

    fn become_idle(&self, next_key: Arc<SigningKey>) {
        let retired = self.key.replace(next_key);
        self.owner_sessions.retirements.add(&retired);
        self.job.take();
        self.log.clear();
        self.usage.send_modify(|usage| usage.has_job = false);
    }

    /// Waits until nothing of this job is left.
    pub(crate) async fn until_erased(&self, job: &Rc<Job<P::Local>>) {
        job.until(Phase::Erased).await;
        self.wait_for(|_| !self.job().is_some_and(|present| Rc::ptr_eq(&present, job))).await;
    }
}
