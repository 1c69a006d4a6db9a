//! One job on a VM, from its claim until it is erased.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use secmpi_proto::control::PeerRequest;
use secmpi_proto::plan::{Plan, Times};
use secmpi_proto::status::{Phase, Status};
use secmpi_session::{Connection, Log, Pipe, Sessions};
use secmpi_stream::Address;
use secmpi_wire::{JobId, PublicKey, Roster, SigningKey};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;

use crate::files::Files;
use crate::rank::{End, Rank, Vm};

/// Of output for an owner who is away. It is in the agent's own memory.
const MAX_OUTPUT: usize = 4 << 20;

pub(crate) struct Job {
    pub id: JobId,
    pub key: Arc<SigningKey>,
    pub vm: Rc<Vm>,
    pub status: watch::Sender<Status>,
    pub member: OnceCell<Member>,
    /// While it runs, with whom to tell of its end.
    pub rank: RefCell<Option<(Rank, oneshot::Sender<End>)>>,
    pub output: Log,
    /// The first rank's, until it has ended.
    pub input: RefCell<Option<mpsc::Sender<Vec<u8>>>>,
    /// The last signal from the owner.
    pub signals: watch::Sender<i32>,
    /// By the other node's index. The first node has one to each of the others, and they have one to it.
    pub links: RefCell<BTreeMap<usize, Connection>>,
    pub sessions: Sessions,
    /// The session of the command that follows the job.
    pub driver: RefCell<Pipe>,
    /// `None` once the job is erased.
    tasks: RefCell<Option<JoinSet<()>>>,
}

/// What a VM has once it is on the roster.
pub(crate) struct Member {
    pub plan: Plan,
    pub roster: Roster,
    pub node: usize,
    /// In the roster's order. They only steer frames.
    pub addresses: Vec<Address>,
    pub files: Rc<RefCell<Files>>,
}

impl Member {
    pub fn name(&self, node: usize) -> &str {
        &self.roster.nodes[node].name
    }
}

impl Job {
    pub fn new(id: JobId, key: Arc<SigningKey>, vm: Rc<Vm>, driver: Pipe) -> Self {
        let (status, member, rank, input, signals, links, sessions) = Default::default();
        let (output, driver, tasks) = (Log::keeping(MAX_OUTPUT), driver.into(), Some(JoinSet::new()).into());
        Self { id, key, vm, status, member, rank, output, input, signals, links, sessions, driver, tasks }
    }

    pub fn join(self: &Rc<Self>, plan: Plan, owner: PublicKey) -> Result<&Member> {
        ensure!(self.phase() == Phase::Claimed, "the node already has a roster");
        let (roster, node) = plan.check(self.id, owner, self.key.public()).map_err(anyhow::Error::msg)?;
        ensure!(plan.is_mpirun, "a Kitten VM has no shell: use `secmpi run`");
        let is_plain = plan.volume.is_none() && plan.ways_out.allowed.is_empty() && plan.ways_out.shared.is_empty();
        ensure!(
            is_plain && plan.mpirun.is_none() && plan.ports.is_none(),
            "a Kitten VM takes no --volume, --allow, --share, --mpirun or --ports"
        );
        let addresses =
            plan.nodes.iter().map(|node| Address::from_ip(node.addresses.first()?.ip)).collect::<Option<_>>();
        let addresses = addresses.context("the job has a node that is no Kitten VM of this cluster")?;
        self.vm.clear_frames();
        let files = Rc::new(RefCell::new(Files::new(self.vm.pool, plan.made)));
        self.status.send_modify(|status| (status.phase, status.uses_private_directory) = (Phase::Joined, true));
        self.spawn(self.clone().live());
        Ok(self.member.get_or_init(|| Member { plan, roster, node, addresses, files }))
    }

    /// A rank runs no handler, so it has no use for a grace period.
    async fn live(self: Rc<Self>) {
        self.until(Phase::Stopping).await;
        let Status { was_stopped, failure, .. } = self.status.borrow().clone();
        for link in self.links.borrow().values() {
            let link = link.clone();
            let request = if was_stopped { PeerRequest::Stop } else { PeerRequest::End(failure.clone()) };
            self.spawn(async move { link.call::<()>(&request).await.map(drop) });
        }
        self.rank.take();
        self.input.take();
        self.advance(Phase::Over);
    }

    pub fn member(&self) -> Result<&Member> {
        self.member.get().context("the node has no roster yet")
    }

    pub fn times(&self) -> Times {
        self.member.get().map_or(Times::DEFAULT, |member| member.plan.times)
    }

    /// Runs a task until the job is erased.
    pub fn spawn<T>(&self, task: impl Future<Output = T> + 'static) {
        if let Some(tasks) = &mut *self.tasks.borrow_mut() {
            while tasks.try_join_next().is_some() {}
            tasks.spawn_local(async { _ = task.await });
        }
    }

    pub fn snapshot(&self) -> Status {
        let has_open_input = self.input.borrow().as_ref().is_some_and(|input| !input.is_closed());
        Status { waits_for_reader: self.output.is_full(), has_open_input, ..self.status.borrow().clone() }
    }

    pub fn phase(&self) -> Phase {
        self.status.borrow().phase
    }

    pub fn advance(&self, phase: Phase) {
        self.status.send_modify(|status| status.advance(phase));
    }

    pub async fn until(&self, phase: Phase) {
        let _ = self.status.subscribe().wait_for(|status| status.phase >= phase).await;
    }

    pub fn stop(&self) {
        self.status.send_modify(Status::stop);
    }

    pub fn end(&self, failure: Option<String>) {
        self.status.send_modify(|status| status.end(failure));
    }

    /// Its pages are wiped as they go back to the pool.
    pub fn erase(&self) {
        self.advance(Phase::Over);
        self.tasks.take();
        self.rank.take();
        self.member.get().into_iter().for_each(|member| member.files.borrow_mut().clear());
        self.links.take().values().for_each(|link| link.pipe.close("it has erased the job"));
        self.vm.clear_frames();
    }
}
