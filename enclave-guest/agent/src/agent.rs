//! The agent's one job, its key, and who may connect.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use secmpi_attest::Attester;
use secmpi_channel::Secured;
use secmpi_wire::{JobId, PublicKey, SigningKey};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;

use crate::job::Job;
use crate::settings::Settings;
use crate::{orphans, owner, peers, process};

/// Long enough for an emulated guest on a busy host.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(60);

pub(crate) struct Agent {
    pub settings: Settings,
    pub attester: Arc<Attester>,
    /// Where it listens, once it does.
    pub port: Cell<Option<u16>>,
    /// The key of the present job, or of the next: a handshake comes before the job is known.
    key: RefCell<Arc<SigningKey>>,
    job: RefCell<Option<Rc<Job>>>,
    owner_connections: watch::Sender<usize>,
}

impl Agent {
    pub fn new(settings: Settings) -> Result<Rc<Self>> {
        process::raise_file_limit();
        orphans::adopt()?;
        Ok(Rc::new(Self {
            attester: Arc::new(Attester::new(&settings.owners, settings.start, settings.tpm.as_deref())?),
            settings,
            port: Cell::new(None),
            key: RefCell::new(Arc::new(SigningKey::generate()?)),
            job: RefCell::new(None),
            owner_connections: watch::Sender::new(0),
        }))
    }

    pub fn job(&self) -> Option<Rc<Job>> {
        self.job.borrow().clone()
    }

    /// Admits the owners and the nodes of the present job. Also returns the key that this end proved.
    pub async fn shake_hands(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> io::Result<(Secured, PublicKey)> {
        let (key, owners) = (self.key.borrow().clone(), self.settings.owners.clone());
        let grant = self.job().and_then(|job| job.member().ok().map(|member| member.grant.clone()));
        let own = key.public();
        let admit = move |peer: &PublicKey| {
            owners.contains(peer) || grant.as_ref().is_some_and(|grant| grant.roster.position(peer).is_some())
        };
        Ok((tokio::time::timeout(HANDSHAKE_LIMIT, secmpi_channel::accept(stream, key, admit)).await??, own))
    }

    /// Ends with the handshake, and serves the connection from then on in a task of its own.
    pub async fn admit(self: Rc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        if let Ok((secured, key)) = self.shake_hands(stream).await {
            tokio::task::spawn_local(self.serve(secured, key));
        }
    }

    /// Serves one connection until it closes.
    pub async fn serve(self: Rc<Self>, secured: Secured, key: PublicKey) {
        let connection = secured.connection.clone();
        if self.settings.owners.contains(&secured.peer) {
            self.owner_connections.send_modify(|count| *count += 1);
            owner::serve(self.clone(), secured, key).await;
            self.owner_connections.send_modify(|count| *count -= 1);
        } else if let Some(job) = self.job().filter(|job| job.key.public() == key) {
            peers::serve(job, secured).await;
        }
        connection.close("the job is over");
    }

    /// Refuses unless the node is idle, or runs this very job for this very owner.
    pub fn ensure_free_for(&self, id: JobId, owner: PublicKey, key: PublicKey) -> Result<()> {
        match self.job() {
            Some(job) if job.owner != owner => bail!("the node is busy with a job of another owner"),
            Some(job) if job.id != id => {
                bail!("the node is busy with job {:.8}: wait for it, or end it with `secmpi stop`", job.id)
            }
            _ => ensure!(self.key.borrow().public() == key, "the node was busy with another job: try again"),
        }
        Ok(())
    }

    pub fn claim(self: &Rc<Self>, id: JobId, owner: PublicKey, key: PublicKey) -> Result<Rc<Job>> {
        self.ensure_free_for(id, owner, key)?;
        ensure!(self.job().is_none(), "this agent is already in the job under another name: list each node once");
        let job = Job::new(id, owner, self.key.borrow().clone(), &self.settings)?;
        self.job.replace(Some(job.clone()));
        Ok(job)
    }

    pub async fn erase(&self, job: &Rc<Job>) -> Result<()> {
        job.erase().await;
        if self.job().is_some_and(|present| Rc::ptr_eq(&present, job)) {
            self.key.replace(Arc::new(SigningKey::generate()?));
            self.job.replace(None);
        }
        Ok(())
    }

    /// Waits until there is neither a job nor an owner.
    pub async fn until_unused(&self) {
        let _ = self.owner_connections.subscribe().wait_for(|&count| count == 0 && self.job().is_none()).await;
    }
}
