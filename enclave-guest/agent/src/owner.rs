//! An owner's connection, and its requests.

use std::cell::RefCell;
use std::ffi::OsString;
use std::rc::Rc;

use anyhow::{Context, Result};
use secmpi_attest::Session;
use secmpi_channel::{Secured, Stream, receive, send};
use secmpi_proto::control::{Bytes, Facts, Reply, Request, Status};
use secmpi_wire::{JobId, PublicKey};
use serde::Serialize;
use tokio::io::AsyncWrite;
use tokio::task::{spawn_blocking, spawn_local};

use crate::agent::Agent;
use crate::job::Job;
use crate::process::Running;
use crate::{facts, program, service};

struct Owner {
    agent: Rc<Agent>,
    key: PublicKey,
    /// The key that the agent proved on this connection.
    node_key: PublicKey,
    binding: [u8; 32],
    /// The job that was claimed or resumed here. It ends with this connection, unless it is detached.
    job: RefCell<Option<Rc<Job>>>,
}

pub(crate) async fn serve(agent: Rc<Agent>, mut secured: Secured, node_key: PublicKey) {
    let owner =
        Rc::new(Owner { agent, key: secured.peer, node_key, binding: secured.binding, job: RefCell::default() });
    // Dropping the set ends the requests, so that none starts anything for an owner that has left.
    let mut requests = tokio::task::JoinSet::new();
    while let Some(stream) = secured.incoming.recv().await {
        while requests.try_join_next().is_some() {}
        requests.spawn_local(owner.clone().answer(stream));
    }
    drop(requests);
    if let Some(job) = owner.job.take().filter(|job| !job.detached.get()) {
        let _ = owner.agent.erase(&job).await;
    }
}

/// Sends the reply to a request. An error also ends the request here.
pub(crate) async fn reply<T: Serialize>(stream: &mut (impl AsyncWrite + Unpin), result: Result<T>) -> Result<()> {
    let message: Reply<&T> = result.as_ref().map_err(|error| format!("{error:#}"));
    send(stream, &message).await?;
    result.map(drop)
}

/// Says whether a request whose answer is the rest of the stream was accepted.
pub(crate) async fn begin<T>(stream: &mut (impl AsyncWrite + Unpin), result: Result<T>) -> Result<T> {
    let message: Reply<()> = result.as_ref().map(drop).map_err(|error| format!("{error:#}"));
    send(stream, &message).await?;
    result
}

impl Owner {
    async fn answer(self: Rc<Self>, mut stream: Stream) -> Result<()> {
        match receive(&mut stream).await? {
            Request::Attest { job, request } => reply(&mut stream, self.attest(job, request).await).await,
            Request::Claim { job, first } => reply(&mut stream, self.claim(job, first)).await,
            Request::Resume { job } => reply(&mut stream, self.resume(job)).await,
            request => match self.job() {
                Ok(job) => self.answer_in(job, request, stream).await,
                refusal => reply(&mut stream, refusal.map(drop)).await,
            },
        }
    }

    fn job(&self) -> Result<Rc<Job>> {
        self.job.borrow().clone().context("this connection has no job")
    }

    fn resume(&self, id: JobId) -> Result<Status> {
        self.agent.ensure_free_for(id, self.key, self.node_key)?;
        let job = self.agent.job().filter(|job| job.detached.get()).context("the job is no longer on this node")?;
        self.job.replace(Some(job.clone()));
        Ok(job.snapshot(&mut job.status.subscribe()))
    }

    async fn answer_in(&self, job: Rc<Job>, request: Request, mut stream: Stream) -> Result<()> {
        let out = &mut stream;
        match request {
            Request::Join(plan) => reply(out, job.join(*plan, &self.agent.settings).await).await,
            Request::Run { program, terminal } => {
                let running = begin(out, program::start(&job, program, terminal)).await?;
                // The program's end is recorded even if this connection goes first.
                spawn_local(program::run_attached(job, running, stream)).await?
            }
            Request::RunDetached(program) => reply(out, program::start_detached(&job, program)).await,
            Request::Follow => begin(out, Ok(&job.program)).await?.follow(out).await,
            Request::Signal(signal) => reply(out, job.program.signal(signal)).await,
            Request::Resize(size) => reply(out, job.program.resize(size)).await,
            Request::StageIn => begin(out, stage(&job, "unpack", Vec::new())).await?.relay(stream).await.map(drop),
            Request::StageOut(paths) => {
                let running = begin(out, stage(&job, "pack", paths.into_iter().map(Into::into).collect())).await?;
                running.copy_stdout(out).await
            }
            Request::Watch => {
                let mut status = begin(out, Ok(job.status.subscribe())).await?;
                loop {
                    let now = job.snapshot(&mut status);
                    send(out, &now).await?;
                    status.changed().await?;
                }
            }
            Request::Detach => {
                job.detached.set(true);
                reply(out, Ok(())).await
            }
            Request::Finish => reply(out, Ok(job.finish().await)).await,
            Request::Erase => {
                // Once begun, erasing goes on without the owner.
                let agent = self.agent.clone();
                reply(out, spawn_local(async move { agent.erase(&job).await }).await?).await
            }
            Request::Attest { .. } | Request::Claim { .. } | Request::Resume { .. } => {
                unreachable!("answered without a job")
            }
        }
    }

    async fn attest(&self, job: JobId, request: Bytes) -> Result<Bytes> {
        self.agent.ensure_free_for(job, self.key, self.node_key)?;
        let session = Session { job, owner: self.key, node: self.node_key, exporter: self.binding };
        let (attester, request) = (self.agent.attester.clone(), secmpi_attest::Request::from_bytes(&request.0)?);
        Ok(Bytes(spawn_blocking(move || attester.answer(&session, &request).to_bytes()).await?))
    }

    fn claim(&self, id: JobId, first: bool) -> Result<Facts> {
        let job = self.agent.claim(id, self.key, self.node_key)?;
        self.job.replace(Some(job.clone()));
        if first && self.agent.port.get().is_none() {
            service::listen_for_peers(&self.agent, self.agent.settings.ports)?;
        }
        if self.agent.settings.listen.is_none() {
            // An owner that attaches again comes by a new login, and shakes hands like any other.
            let agent = self.agent.clone();
            job.accept_on("owner", move |stream| drop(spawn_local(agent.clone().admit(stream))))?;
        }
        facts::gather(job.directory.path(), self.agent.port.get())
    }
}

/// Files are read and written by a process of the job's user, so that an agent that is root follows none of its links.
fn stage(job: &Job, helper: &str, paths: Vec<OsString>) -> Result<Running> {
    let arguments = [helper.into(), "--".into(), job.directory.work().into()].into_iter().chain(paths);
    Running::piped(job.member()?.launcher.command(job.directory.agent()).args(arguments))
}
