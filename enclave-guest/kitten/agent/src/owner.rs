//! The owner's session, and its requests.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow};
use secmpi_attest::Session;
use secmpi_proto::control::{Bytes, Input, JobRequest, Program, Request};
use secmpi_proto::frame::receive;
use secmpi_proto::plan::{Facts, Plan};
use secmpi_proto::status::{Phase, Status};
use secmpi_session::{Connection, Pipe, Stream, begin, reply, report_changes};
use secmpi_wire::{JobId, PublicKey};
use tokio::task::{JoinSet, spawn_local};

use crate::job::Job;
use crate::node::Node;
use crate::{launch, peers, staging};

struct Owner {
    node: Rc<Node>,
    pipe: Pipe,
    /// The key that the agent proved in this session, and the binding of its first connection.
    proof: (PublicKey, [u8; 32]),
    /// The job that was claimed or resumed here.
    job: RefCell<Option<Rc<Job>>>,
}

pub(crate) async fn serve(node: Rc<Node>, pipe: Pipe, proof: (PublicKey, [u8; 32])) {
    let (_connection, mut incoming) = Connection::server(pipe.clone());
    let (owner, mut requests) = (Rc::new(Owner { node, pipe, proof, job: RefCell::default() }), JoinSet::new());
    while let Some(stream) = incoming.recv().await {
        while requests.try_join_next().is_some() {}
        requests.spawn_local(owner.clone().answer(stream));
    }
}

impl Owner {
    async fn answer(self: Rc<Self>, mut stream: Stream) -> Result<()> {
        match receive(&mut stream).await? {
            Request::Attest { job, request } => reply(&mut stream, self.attest(job, &request)).await,
            Request::Claim { job } => reply(&mut stream, self.claim(job)).await,
            Request::Resume { job, drive } => reply(&mut stream, self.resume(job, drive)).await,
            Request::Job(request) => {
                let job = self.job.borrow().clone().context("this session has no job");
                match job {
                    Ok(job) => self.answer_in(job, request, stream).await,
                    refusal => reply(&mut stream, refusal.map(drop)).await,
                }
            }
        }
    }

    fn attest(&self, job: JobId, request: &Bytes) -> Result<Bytes> {
        self.node.ensure_free_for(job, self.proof.0)?;
        let session = Session { job, owner: self.node.owner, node: self.proof.0, exporter: self.proof.1 };
        Ok(Bytes((self.node.attest)(&session, &secmpi_attest::Request::from_bytes(&request.0)?).to_bytes()))
    }

    fn claim(&self, id: JobId) -> Result<Facts> {
        self.node.ensure_free_for(id, self.proof.0)?;
        self.job.replace(Some(self.node.claim(id, self.pipe.clone())?));
        let (hostname, addresses, obstacle, parent_directory) = Default::default();
        let boot_id = self.proof.0.to_string();
        Ok(Facts { hostname, addresses, port: 0, boot_id, processors: 1, obstacle, parent_directory })
    }

    fn resume(&self, id: JobId, drive: bool) -> Result<Status> {
        self.node.ensure_free_for(id, self.proof.0)?;
        let job = self.node.job().context("the job is no longer on this node")?;
        if self.job.replace(Some(job.clone())).is_none() && drive {
            job.driver.replace(self.pipe.clone()).close("another secmpi command has taken the job over");
        }
        Ok(job.snapshot())
    }

    async fn join(&self, job: &Rc<Job>, plan: Plan) -> Result<Vec<String>> {
        let member = job.join(plan, self.node.owner)?;
        if member.plan.attestation.is_some() {
            let why =
                "Kitten VMs cannot reach the attestation service, so only a command that is attached attests them";
            job.status.send_modify(|status| status.unattested = Some(why.into()));
        }
        if member.node > 0 {
            peers::link_to_first(job).await?;
        }
        Ok(Vec::new())
    }

    async fn answer_in(&self, job: Rc<Job>, request: JobRequest, mut stream: Stream) -> Result<()> {
        let out = &mut stream;
        match request {
            JobRequest::Join(plan) => return reply(out, self.join(&job, *plan).await).await,
            // What has begun goes on without the owner.
            JobRequest::Run { program: Program::Mpirun(arguments), is_detached, .. } => {
                return reply(out, spawn_local(launch::start(job, arguments, is_detached)).await?).await;
            }
            JobRequest::Input => {
                let input = job.input.borrow().clone();
                begin(out, anyhow::Ok(())).await?;
                while let Input::Data(data) = receive(out).await?
                    && let Some(input) = &input
                    && input.send(data.0).await.is_ok()
                {}
                job.input.take();
                return Ok(());
            }
            JobRequest::Follow => return Ok(job.output.follow(stream, &self.pipe).await?),
            JobRequest::Files => return staging::serve(&begin(out, job.member()).await?.files, out).await,
            JobRequest::Watch => return Ok(report_changes(out, &job.status, || job.snapshot()).await?),
            JobRequest::Finish(failure) => {
                job.end(failure);
                job.until(Phase::Over).await;
                return reply(out, anyhow::Ok(job.snapshot())).await;
            }
            JobRequest::Signal(number) => _ = job.signals.send_replace(number),
            JobRequest::Stop => job.stop(),
            JobRequest::Erase => self.node.erase(&job)?,
            _ => return reply(out, Err::<(), _>(anyhow!("a Kitten VM has no shell, terminal or volume"))).await,
        }
        reply(out, anyhow::Ok(())).await
    }
}
