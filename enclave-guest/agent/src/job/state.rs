//! A job's state on a node, and the requests that move it on. [`super::life`] acts on them.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use secmpi_attest::Attester;
use secmpi_proto::plan::Times;
use secmpi_proto::status::{Phase, Status, Traffic};
use secmpi_sandbox::Isolation;
use secmpi_session::{Connection, Pipe, Sessions};
use secmpi_wire::{JobId, PublicKey, SigningKey};
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;

use super::ledger::Ledger;
use super::member::Member;
use super::mounted::Mounted;
use super::running::Running;
use super::traffic::SectcpTraffic;

const MAX_BLOCKED: usize = 8;

pub(crate) struct Job {
    pub id: JobId,
    pub owner: PublicKey,
    pub key: Arc<SigningKey>,
    pub(super) attester: Arc<Attester>,
    pub status: watch::Sender<Status>,
    pub program: Running,
    pub(super) volume: Mounted,
    /// The best that this node can do.
    pub(super) isolation: Isolation,
    pub(super) member: OnceCell<Member>,
    /// Held while the sandbox is made or destroyed.
    pub(super) building: Mutex<()>,
    pub(super) ledger: RefCell<Ledger>,
    pub(super) sectcp: SectcpTraffic,
    pub(super) connected_ranks: watch::Sender<usize>,
    /// When a launcher last had `SIGTERM`.
    pub(super) terminated: Cell<Option<Instant>>,
    /// By the other node's index. The first node has one to each of the others, and they have one to it.
    pub(super) links: RefCell<HashMap<usize, Connection>>,
    pub(super) sessions: Sessions,
    /// Every session with another node.
    pub(super) pipes: RefCell<Vec<Pipe>>,
    /// For each node that is waited for, by how many links.
    silences: RefCell<HashMap<usize, usize>>,
    /// The session of the command that follows the job and will fetch its results.
    driver: RefCell<Connection>,
    /// `None` once the job is erased.
    tasks: RefCell<Option<JoinSet<()>>>,
}

impl Job {
    pub fn new(
        id: JobId,
        owner: PublicKey,
        key: Arc<SigningKey>,
        attester: Arc<Attester>,
        driver: Connection,
        isolation: Isolation,
    ) -> Self {
        Self {
            id,
            owner,
            key,
            attester,
            status: watch::Sender::default(),
            program: Running::default(),
            volume: Mounted::default(),
            isolation,
            member: OnceCell::new(),
            building: Mutex::default(),
            ledger: RefCell::default(),
            sectcp: SectcpTraffic::default(),
            connected_ranks: watch::Sender::new(0),
            terminated: Cell::new(None),
            links: RefCell::default(),
            sessions: Sessions::default(),
            pipes: RefCell::default(),
            silences: RefCell::default(),
            driver: RefCell::new(driver),
            tasks: RefCell::new(Some(JoinSet::new())),
        }
    }

    pub fn member(&self) -> Result<&Member> {
        self.member.get().context("the node has no roster yet")
    }

    /// The member, if the job may still start processes.
    pub(super) fn running(&self) -> Result<&Member> {
        let status = self.status.borrow();
        ensure!(status.phase < Phase::Ending, "{}", status.failure.as_deref().unwrap_or("the job is over"));
        self.member()
    }

    pub fn times(&self) -> Times {
        self.member.get().map_or(Times::DEFAULT, |member| member.plan.times)
    }

    pub fn driver(&self) -> Connection {
        self.driver.borrow().clone()
    }

    pub fn hand_to(&self, driver: Connection) {
        self.driver.replace(driver).pipe.close("another secmpi command has taken the job over");
    }

    /// Runs a task until the job is erased. What it could report, it has reported to whoever asked for it.
    pub(super) fn spawn<T>(&self, task: impl Future<Output = T> + 'static) {
        if let Some(tasks) = &mut *self.tasks.borrow_mut() {
            while tasks.try_join_next().is_some() {}
            tasks.spawn_local(async { _ = task.await });
        }
    }

    pub(super) fn is_erased(&self) -> bool {
        self.tasks.borrow().is_none()
    }

    pub fn snapshot(&self) -> Status {
        let router = self.member.get().and_then(|member| member.router.as_ref());
        Status {
            traffic: Traffic {
                sectcp: self.sectcp.bytes(),
                ..router.map(|router| router.traffic()).unwrap_or_default()
            },
            has_lost_files: self.member.get().is_some_and(|member| member.sandbox.lost().now_or_never().is_some()),
            waits_for_reader: self.program.output.is_full(),
            has_open_input: self.program.input().is_ok_and(|input| input.is_open()),
            waits_for_store: self.volume.waits_for_store(),
            ..self.status.borrow().clone()
        }
    }

    pub(super) fn phase(&self) -> Phase {
        self.status.borrow().phase
    }

    pub(super) fn advance(&self, phase: Phase) {
        self.status.send_modify(|status| status.advance(phase));
    }

    pub(super) async fn until(&self, phase: Phase) {
        let _ = self.status.subscribe().wait_for(|status| status.phase >= phase).await;
    }

    pub fn stop(&self) {
        self.status.send_modify(Status::stop);
    }

    pub(super) fn end(&self, failure: Option<String>) {
        self.status.send_modify(|status| status.end(failure));
    }

    /// Waits until no process is left. A failure that the owner has found cuts the grace period short.
    pub async fn finish(&self, failure: Option<String>) -> Status {
        let is_urgent = failure.is_some();
        self.end(failure);
        if is_urgent {
            self.advance(Phase::Ending);
        }
        self.until(Phase::Over).await;
        self.snapshot()
    }

    pub async fn erase(&self) {
        self.advance(Phase::Over);
        self.tasks.take();
        self.volume.relay.close();
        self.volume.device.take();
        let _building = self.building.lock().await;
        if let Some(member) = self.member.get() {
            member.sandbox.destroy().await;
        }
        self.links.take();
        self.pipes.take().iter().for_each(|pipe| pipe.close("it has erased the job"));
    }

    /// Each `true` must be followed by a `false`, or the node stays silent.
    pub(super) fn set_silent(&self, node: usize, is_silent: bool) {
        let mut silences = self.silences.borrow_mut();
        let count = silences.entry(node).or_default();
        *count = if is_silent { *count + 1 } else { count.saturating_sub(1) };
        silences.retain(|_, count| *count > 0);
        self.status.send_modify(|status| status.silent = silences.keys().copied().collect());
    }

    pub(super) fn note_blocked(&self, wanted: String) {
        self.status.send_if_modified(|status| {
            let is_new = status.blocked.len() < MAX_BLOCKED && !status.blocked.contains(&wanted);
            status.blocked.extend(is_new.then_some(wanted));
            is_new
        });
    }
}
