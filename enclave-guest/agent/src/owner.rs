//! An owner's session, and its requests.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use secmpi_attest::Session;
use secmpi_proto::control::{Bytes, JobRequest, Request};
use secmpi_proto::frame::receive;
use secmpi_proto::plan::Facts;
use secmpi_proto::status::Status;
use secmpi_session::{Connection, Pipe, Stream, begin, reply, report_changes};
use secmpi_wire::{JobId, PublicKey};
use tokio::task::{JoinSet, spawn_blocking, spawn_local};

use crate::agent::Agent;
use crate::facts;
use crate::job::{Job, files, join, program, volume};

struct Owner {
    agent: Rc<Agent>,
    connection: Connection,
    key: PublicKey,
    /// The key that the agent proved in this session.
    node_key: PublicKey,
    /// That of the session's first connection.
    binding: [u8; 32],
    /// The job that was claimed or resumed here.
    job: RefCell<Option<Rc<Job>>>,
}

pub(crate) async fn serve(agent: Rc<Agent>, pipe: Pipe, key: PublicKey, node_key: PublicKey, binding: [u8; 32]) {
    let (connection, mut incoming) = Connection::server(pipe);
    let owner = Rc::new(Owner { agent, connection, key, node_key, binding, job: RefCell::default() });
    // Dropping the set ends the requests, so that none starts anything for an owner that has left.
    let mut requests = JoinSet::new();
    while let Some(stream) = incoming.recv().await {
        while requests.try_join_next().is_some() {}
        requests.spawn_local(owner.clone().answer(stream));
    }
}

impl Owner {
    async fn answer(self: Rc<Self>, mut stream: Stream) -> Result<()> {
        match receive(&mut stream).await? {
            Request::Attest { job, request } => reply(&mut stream, self.attest(job, request).await).await,
            Request::Claim { job } => reply(&mut stream, self.claim(job).await).await,
            Request::Resume { job, drive } => reply(&mut stream, self.resume(job, drive)).await,
            Request::Job(request) => match self.job() {
                Ok(job) => self.answer_in(job, request, stream).await,
                refusal => reply(&mut stream, refusal.map(drop)).await,
            },
        }
    }

    fn job(&self) -> Result<Rc<Job>> {
        self.job.borrow().clone().context("this session has no job")
    }

    async fn attest(&self, job: JobId, request: Bytes) -> Result<Bytes> {
        self.agent.ensure_free_for(job, self.key, self.node_key)?;
        let session = Session { job, owner: self.key, node: self.node_key, exporter: self.binding };
        let (attester, request) = (self.agent.attester.clone(), secmpi_attest::Request::from_bytes(&request.0)?);
        Ok(Bytes(spawn_blocking(move || attester.answer(&session, &request).to_bytes()).await?))
    }

    async fn claim(&self, id: JobId) -> Result<Facts> {
        let settings = &self.agent.settings;
        ensure!(std::env::current_exe()?.exists(), "secmpi was replaced on this node: restart secmpi-agent");
        let ability = secmpi_sandbox::probe(&settings.user).await?;
        let facts = facts::gather(self.agent.port.get(), &ability, settings.runtime_dir.as_deref())?;
        self.agent.ensure_free_for(id, self.key, self.node_key)?;
        self.job.replace(Some(self.agent.claim(id, self.key, self.connection.clone(), ability)?));
        Ok(facts)
    }

    fn resume(&self, id: JobId, drive: bool) -> Result<Status> {
        self.agent.ensure_free_for(id, self.key, self.node_key)?;
        let job = self.agent.job().context("the job is no longer on this node")?;
        if self.job.replace(Some(job.clone())).is_none() && drive {
            job.hand_to(self.connection.clone());
        }
        Ok(job.snapshot())
    }

    async fn answer_in(&self, job: Rc<Job>, request: JobRequest, mut stream: Stream) -> Result<()> {
        let out = &mut stream;
        match request {
            // What has begun on these goes on without the owner.
            JobRequest::Join(plan) => {
                let agent = self.agent.clone();
                reply(out, spawn_local(async move { join::join(&job, *plan, &agent.settings).await }).await?).await
            }
            JobRequest::Run { program, terminal, is_detached } => {
                reply(out, spawn_local(program::start(job, program, terminal, is_detached)).await?).await
            }
            JobRequest::Snapshot => reply(out, spawn_local(volume::snapshot(job)).await?).await,
            JobRequest::Erase => {
                let agent = self.agent.clone();
                reply(out, spawn_local(async move { agent.erase(&job).await }).await?).await
            }
            JobRequest::Input => {
                let input = begin(out, job.program.input()).await?;
                input.take_from(out).await
            }
            JobRequest::Follow => Ok(job.program.output.follow(stream, &self.connection.pipe).await?),
            JobRequest::Signal(signal) => {
                job.program.signal(signal);
                reply(out, anyhow::Ok(())).await
            }
            JobRequest::Resize(size) => reply(out, job.program.resize(size)).await,
            JobRequest::Files => files::serve(&job, stream).await,
            JobRequest::Mount(ticket) => reply(out, volume::mount(job, ticket).await).await,
            JobRequest::Store { only_if_needed } => {
                volume::ask_owner(&job, stream, &self.connection.pipe, only_if_needed).await
            }
            JobRequest::Watch => Ok(report_changes(out, &job.status, || job.snapshot()).await?),
            JobRequest::Stop => {
                job.stop();
                reply(out, anyhow::Ok(())).await
            }
            JobRequest::Finish(failure) => reply(out, anyhow::Ok(job.finish(failure).await)).await,
        }
    }
}
