//! The agent's life: whom it lets in, its one job, and the loop that shares the core between its tasks and the rank.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use secmpi_attest::{Request, Response, Session};
use secmpi_proto::status::Phase;
use secmpi_session::{ConnectError, Health, Pipe, Sessions};
use secmpi_wire::{JobId, PublicKey, SigningKey};
use tokio::sync::Notify;
use tokio::task::{AbortHandle, LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

use crate::frames::Connection;
use crate::hardware::Hardware;
use crate::job::Job;
use crate::owner;
use crate::peers::{self, HANDSHAKE_LIMIT};
use crate::rank::{Turn, Vm};

/// Beyond this many unfinished handshakes the oldest is dropped, so strangers cannot lock the owner out.
const MAX_HANDSHAKES: usize = 64;
/// A VM that owns its core stays awake so long after a frame, and for a rank's sleep that ends before its next tick.
const AWAKE: Duration = Duration::from_millis(2);
const LONG_TICK: Duration = Duration::from_millis(50);

/// Answers a verifier's request that came on this session.
pub type Attest = Box<dyn Fn(&Session, &Request) -> Response>;

pub(crate) struct Node {
    pub owner: PublicKey,
    pub attest: Attest,
    vm: Rc<Vm>,
    /// The key of the present job, or of the next: a handshake comes before the job is known.
    key: RefCell<Arc<SigningKey>>,
    job: RefCell<Option<Rc<Job>>>,
    sessions: Sessions,
}

/// Serves `owner` until the VM fails.
pub fn serve(hardware: Hardware, owner: PublicKey, attest: Attest) -> Result<Infallible> {
    let (vm, key) = (Rc::new(Vm::new(hardware)?), RefCell::new(Arc::new(SigningKey::generate()?)));
    let node = Rc::new(Node { owner, attest, vm, key, job: RefCell::default(), sessions: Sessions::default() });
    let tasks_wait = Arc::new(Notify::new());
    let (mut runtime, signal) = (tokio::runtime::Builder::new_current_thread(), tasks_wait.clone());
    let runtime = runtime.enable_time().on_thread_park(move || signal.notify_one()).build()?;
    LocalSet::new().block_on(&runtime, node.turn_by_turn(&tasks_wait))
}

impl Node {
    /// Each turn begins when no task can go on. The runtime never sleeps by itself, since only the mailbox can wake a VM.
    async fn turn_by_turn(self: Rc<Self>, tasks_wait: &Notify) -> Result<Infallible> {
        let (vm, mut handshakes, mut heard) = (&self.vm, VecDeque::<AbortHandle>::new(), Instant::now());
        loop {
            tasks_wait.notified().await;
            if vm.frames.poll()? {
                heard = Instant::now();
                while let Some(connection) = vm.frames.accept() {
                    handshakes.retain(|handshake| !handshake.is_finished());
                    handshakes.drain(..handshakes.len() / MAX_HANDSHAKES).for_each(|oldest| oldest.abort());
                    handshakes.push_back(
                        spawn_local(timeout(HANDSHAKE_LIMIT, self.clone().admit(connection))).abort_handle(),
                    );
                }
                tasks_wait.notified().await;
                // The answers leave before the rank takes the core.
                vm.frames.poll()?;
                self.run_rank()?;
            } else if let Turn::Idle(until) = self.run_rank()? {
                let is_soon = heard.elapsed() < AWAKE || until.is_some_and(|until| until < Instant::now() + LONG_TICK);
                if !(vm.frames.agent_has_work() || vm.owns_core && is_soon) {
                    vm.frames.wait()?;
                }
                vm.naps.set(vm.naps.get() + 1);
            }
        }
    }

    fn run_rank(&self) -> Result<Turn> {
        let Some(job) = self.job() else { return Ok(Turn::Idle(None)) };
        let mut running = job.rank.borrow_mut();
        Ok(match running.as_mut().map_or(Ok(Turn::Idle(None)), |(rank, _)| rank.run())? {
            Turn::Ended(end) => {
                let _ = running.take().map(|(_, ending)| ending.send(end));
                Turn::Busy
            }
            turn => turn,
        })
    }

    /// Admits the owner and the VMs of the present job.
    async fn admit(self: Rc<Self>, connection: Connection) -> Result<(), ConnectError> {
        let (key, owner, job) = (self.key.borrow().clone(), self.owner, self.job());
        let roster = job.as_ref().and_then(|job| Some(job.member.get()?.roster.clone()));
        let is_known =
            move |peer: &PublicKey| *peer == owner || roster.as_ref().is_some_and(|all| all.position(peer).is_some());
        let carrier = secmpi_session::accept(connection, key.clone(), is_known).await?;
        if let Some(job) = job.filter(|_| carrier.peer != owner) {
            return peers::admit(job, carrier).await;
        }
        let proof = (key.public(), carrier.binding);
        if let Some((_, pipe)) = self.sessions.admit(carrier).await? {
            spawn_local(owner::serve(self, pipe, proof));
        }
        Ok(())
    }

    pub fn job(&self) -> Option<Rc<Job>> {
        self.job.borrow().clone()
    }

    /// Refuses unless the VM is idle, or runs this very job.
    pub fn ensure_free_for(&self, id: JobId, key: PublicKey) -> Result<()> {
        if let Some(job) = self.job().filter(|job| job.id != id) {
            bail!("the node is busy with job {:.8}: wait for it, or end it with `secmpi stop`", job.id);
        }
        ensure!(self.key.borrow().public() == key, "the node was busy with another job: try again");
        Ok(())
    }

    pub fn claim(self: &Rc<Self>, id: JobId, driver: Pipe) -> Result<Rc<Job>> {
        ensure!(self.job().is_none(), "this agent is already in the job under another name: list each node once");
        let job = Rc::new(Job::new(id, self.key.borrow().clone(), self.vm.clone(), driver));
        self.job.replace(Some(job.clone()));
        job.spawn(self.clone().erase_when_given_up(job.clone()));
        Ok(job)
    }

    /// A job that has not started is nothing without its owner. One that has is kept until its results have waited for
    /// the stated time.
    async fn erase_when_given_up(self: Rc<Self>, job: Rc<Job>) -> Result<()> {
        let mut wanted = Instant::now();
        while wanted.elapsed().as_secs() < u64::from(job.times().keep).max(1) {
            let (driver, was_started) = (job.driver.borrow().clone(), job.status.borrow().was_started);
            let is_cut = *driver.health().borrow() == Health::Cut;
            if !was_started && (driver.end().is_some() || (is_cut && job.phase() == Phase::Claimed)) {
                break;
            }
            if job.phase() < Phase::Over || driver.is_up() {
                wanted = Instant::now();
            }
            sleep(Duration::from_millis(500)).await;
        }
        self.erase(&job)
    }

    pub fn erase(&self, job: &Rc<Job>) -> Result<()> {
        if self.job.borrow_mut().take_if(|present| Rc::ptr_eq(present, job)).is_some() {
            job.erase();
            self.key.replace(Arc::new(SigningKey::generate()?));
        }
        Ok(())
    }
}
