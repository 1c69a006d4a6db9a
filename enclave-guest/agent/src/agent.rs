//! The agent's one job, its key, and how long it holds them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use secmpi_attest::Attester;
use secmpi_proto::status::Phase;
use secmpi_sandbox::Ability;
use secmpi_session::{Connection, Health, Pipe};
use secmpi_wire::{JobId, PublicKey, SigningKey};
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::job::Job;
use crate::settings::Settings;

const TICK: Duration = Duration::from_secs(1);

pub(crate) struct Agent {
    pub settings: Settings,
    pub attester: Arc<Attester>,
    /// Where it listens, once it does.
    pub port: Cell<u16>,
    /// The key of the present job, or of the next: a handshake comes before the job is known.
    key: RefCell<Arc<SigningKey>>,
    job: RefCell<Option<Rc<Job>>>,
    owners: RefCell<Vec<Pipe>>,
    /// The job, or the health of an owner's session, has changed.
    changed: Notify,
    visited: Notify,
}

impl Agent {
    pub fn new(settings: Settings) -> Result<Rc<Self>> {
        secmpi_sandbox::raise_file_limit();
        Ok(Rc::new(Self {
            attester: Arc::new(Attester::new(&settings.owners, settings.start, settings.tpm.as_deref())?),
            settings,
            port: Cell::new(0),
            key: RefCell::new(Arc::new(SigningKey::generate()?)),
            job: RefCell::new(None),
            owners: RefCell::default(),
            changed: Notify::new(),
            visited: Notify::new(),
        }))
    }

    pub fn key(&self) -> Arc<SigningKey> {
        self.key.borrow().clone()
    }

    pub fn job(&self) -> Option<Rc<Job>> {
        self.job.borrow().clone()
    }

    /// Counts a session among the owners' from now on.
    pub fn add_owner(self: &Rc<Self>, pipe: Pipe) {
        self.owners.borrow_mut().push(pipe.clone());
        self.visited.notify_one();
        let (this, mut health) = (self.clone(), pipe.health());
        spawn_local(async move {
            while pipe.end().is_none() && health.changed().await.is_ok() {
                this.changed.notify_waiters();
            }
            this.owners.borrow_mut().retain(|pipe| pipe.end().is_none());
        });
    }

    fn has_owner(&self) -> bool {
        self.owners.borrow().iter().any(Pipe::is_up)
    }

    /// Refuses unless the node is idle, or runs this very job for this very owner.
    pub fn ensure_free_for(&self, id: JobId, owner: PublicKey, key: PublicKey) -> Result<()> {
        match self.job() {
            Some(job) if job.owner != owner => bail!("the node is busy with a job of another owner"),
            Some(job) if job.id != id => {
                bail!("the node is busy with job {:.8}: wait for it, or end it with `secmpi stop`", job.id)
            }
            _ => ensure!(self.key().public() == key, "the node was busy with another job: try again"),
        }
        Ok(())
    }

    pub fn claim(self: &Rc<Self>, id: JobId, owner: PublicKey, driver: Connection, able: Ability) -> Result<Rc<Job>> {
        ensure!(self.job().is_none(), "this agent is already in the job under another name: list each node once");
        let job = Rc::new(Job::new(id, owner, self.key(), self.attester.clone(), driver, able.isolation));
        self.job.replace(Some(job.clone()));
        let (this, held) = (self.clone(), job.clone());
        spawn_local(async move {
            this.until_given_up(&held).await;
            this.erase(&held).await
        });
        Ok(job)
    }

    /// A job that has not started is nothing without its owner. One that has is kept until its results have waited
    /// for the stated time.
    async fn until_given_up(&self, job: &Rc<Job>) {
        let mut wanted = Instant::now();
        while self.holds(job) {
            let (status, driver) = (job.status.borrow().clone(), job.driver().pipe);
            let is_cut = *driver.health().borrow() == Health::Cut;
            if !status.was_started && (driver.end().is_some() || (is_cut && status.phase == Phase::Claimed)) {
                return;
            }
            if status.phase < Phase::Over || driver.is_up() {
                wanted = Instant::now();
            } else if !self.has_owner() && wanted.elapsed().as_secs() >= job.times().keep.into() {
                return;
            }
            let _ = timeout(TICK, self.changed.notified()).await;
        }
    }

    fn holds(&self, job: &Rc<Job>) -> bool {
        self.job().is_some_and(|present| Rc::ptr_eq(&present, job))
    }

    pub async fn erase(&self, job: &Rc<Job>) -> Result<()> {
        job.erase().await;
        if self.holds(job) {
            self.key.replace(Arc::new(SigningKey::generate()?));
            self.job.replace(None);
            self.changed.notify_waiters();
        }
        Ok(())
    }

    /// Waits until an owner has begun a session.
    pub async fn until_visited(&self) {
        self.visited.notified().await;
    }

    /// Waits until there is neither a job nor an owner.
    pub async fn until_unused(&self) {
        let may_speak = |pipe: &Pipe| matches!(*pipe.health().borrow(), Health::Up | Health::Silent);
        while self.job().is_some() || self.owners.borrow().iter().any(may_speak) {
            self.changed.notified().await;
        }
    }
}
