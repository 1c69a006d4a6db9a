//! The session of one of an owner's commands, and its requests.

use std::cell::OnceCell;
use std::rc::Rc;

use anyhow::Result;
use secmpi_node::output::OutputLog;
use secmpi_node::{Event, Membership};
use secmpi_proto::control::{
    Attest, Claim, Erase, Finish, GetAgentLog, Join, Leave, Request, Resume, Run, SendInput, Signal, Stop, TakeTurn,
    Warnings, Watch,
};
use secmpi_proto::distribution::JoinByDigest;
use secmpi_proto::frame::{receive, send};
use secmpi_proto::liveness::{Liveness, Loss};
use secmpi_proto::plan::{Facts, Plan};
use secmpi_proto::request::Refusal;
use secmpi_proto::status::{Phase, Status};
use secmpi_proto::stdio::Bytes;
use secmpi_session::{Connection, Pipe, Stream, accept_call, reply};
use secmpi_wire::{JobId, PublicKey};
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use crate::agent::{Agent, Caller};
use crate::input::{InputQueue, MAX_ATTACHED};
use crate::job::{Admission, Job, PendingStart};
use crate::platform::{Binding, Platform, refuse};
use crate::tasks::{Tasks, spawn_logged};
use crate::{output, peers};

struct OwnerSession<P: Platform> {
    agent: Rc<Agent<P>>,
    connection: Connection,
    caller: Caller,
    /// That of the session's first connection.
    exporter: [u8; 32],
    /// The job that was claimed or resumed in this session.
    job: OnceCell<Rc<Job<P::Local>>>,
}

/// Serves a new session in the background, until it ends.
pub(crate) fn serve<P: Platform>(
    agent: Rc<Agent<P>>,
    pipe: Pipe,
    owner: PublicKey,
    node_key: PublicKey,
    exporter: [u8; 32],
) {
    let (connection, mut incoming) = Connection::server(pipe);
    let caller = Caller { command: agent.new_command(), owner, node_key };
    let session = Rc::new(OwnerSession { agent, connection, caller, exporter, job: OnceCell::new() });
    spawn_logged("owner's liveness", session.clone().report_liveness());
    spawn_logged("owner's session", async move {
        // Dropping these cancels them, so that none starts anything for a command that has left.
        let requests = Tasks::default();
        while let Some(stream) = incoming.recv().await {
            requests.spawn("owner's request", session.clone().answer(stream));
        }
        Ok(())
    });
}

impl<P: Platform> OwnerSession<P> {
    async fn report_liveness(self: Rc<Self>) -> Result<()> {
        let command = self.caller.command;
        let mut liveness = Liveness::Up;
        while !matches!(liveness, Liveness::Lost(_)) {
            let was_up = liveness == Liveness::Up;
            liveness = self.connection.pipe.changed_from(&liveness).await;
            let is_up = liveness == Liveness::Up;
            if is_up != was_up {
                self.agent.count_owner(is_up);
            }
            if let Some(job) = self.job.get() {
                self.log(|| tracing::info!(command = command.0, ?liveness, "a command's liveness has changed"));
                job.handle(Event::CommandLiveness(command, liveness.clone()));
            }
        }
        if let Some(job) = self.job.get() {
            job.commands.borrow_mut().remove(&command);
        }
        Ok(())
    }

    /// The log is the present job's, and may be fetched by another owner than this one.
    fn log(&self, write: impl FnOnce()) {
        if self.job.get().is_some_and(|job| job.phase() < Phase::Erased) {
            write();
        }
    }

    async fn answer(self: Rc<Self>, mut stream: Stream) -> Result<()> {
        let request: Request = receive(&mut stream).await?;
        self.log(|| tracing::debug!(command = self.caller.command.0, request = request.name(), "a command asks"));
        match request {
            Request::Attest(request) => reply::<Attest>(&mut stream, self.attest(request).await).await?,
            Request::Claim(Claim { job }) => reply::<Claim>(&mut stream, self.claim(job).await).await?,
            Request::Resume(request) => reply::<Resume>(&mut stream, self.resume(request)).await?,
            Request::Leave(Leave) => reply::<Leave>(&mut stream, Ok(())).await?,
            request => match self.job.get() {
                Some(job) => self.answer_about(job.clone(), request, stream).await?,
                None => refuse(stream, Refusal::NoJob).await?,
            },
        }
        Ok(())
    }

    async fn attest(&self, request: Attest) -> Result<Bytes> {
        self.agent.ensure_free_for(request.job, self.caller)?;
        let Caller { owner, node_key, .. } = self.caller;
        let binding = Binding { job: request.job, owner, node: node_key, exporter: self.exporter };
        self.agent.platform.attest(binding, request.request).await
    }

    async fn claim(&self, id: JobId) -> Result<Facts> {
        // That changes the node's key, so this session cannot have the node. The owner begins another.
        if self.agent.release_unused_claim().await {
            return Err(Refusal::KeyRetired.into());
        }
        let (facts, local) = self.agent.platform.describe(self.caller.node_key).await?;
        let job = self.agent.claim(id, self.caller, local)?;
        self.attach(job);
        Ok(facts)
    }

    fn resume(&self, request: Resume) -> Result<Status> {
        self.agent.ensure_free_for(request.job, self.caller)?;
        let job = self.agent.job().ok_or(Refusal::NoJob)?;
        if self.job.get().is_none() {
            tracing::info!(command = self.caller.command.0, role = ?request.role, "a command has returned");
            job.handle(Event::CommandArrived(self.caller.command, request.role));
            self.attach(job.clone());
        }
        Ok(self.status(&job))
    }

    fn attach(&self, job: Rc<Job<P::Local>>) {
        let command = self.caller.command;
        job.commands.borrow_mut().insert(command, self.connection.clone());
        // The session may have fallen silent since it sent its request.
        job.handle(Event::CommandLiveness(command, self.connection.pipe.liveness()));
        self.job.get_or_init(|| job);
    }

    fn status(&self, job: &Job<P::Local>) -> Status {
        let mut status = job.status(self.caller.command);
        self.agent.platform.measure(job, &mut status);
        status
    }

    async fn answer_about(&self, job: Rc<Job<P::Local>>, request: Request, mut stream: Stream) -> Result<()> {
        let platform = &self.agent.platform;
        let command = self.caller.command;
        match request {
            Request::Join(Join(plan)) => {
                // Once begun, this goes on without the owner, so that nothing is left half made.
                let joined = spawn_local(join(platform.clone(), job, *plan)).await?;
                reply::<Join>(&mut stream, joined).await?;
            }
            Request::JoinByDigest(request) => {
                let joined = match platform.fetch_plan(&job, request).await {
                    Some(plan) => spawn_local(join(platform.clone(), job, plan)).await?.map(Some),
                    None => Ok(None),
                };
                reply::<JoinByDigest>(&mut stream, joined).await?;
            }
            Request::Run(request) => reply::<Run>(&mut stream, run::<P>(&job, request).await).await?,
            Request::Stop(Stop) => {
                job.handle(Event::Stop);
                reply::<Stop>(&mut stream, Ok(())).await?;
            }
            Request::TakeTurn(TakeTurn) => {
                job.handle(Event::TakeTurn(command));
                job.wait_for(|machine| machine.driver() == Some(command) || machine.phase() == Phase::Erased).await;
                reply::<TakeTurn>(&mut stream, Ok(self.status(&job))).await?;
            }
            Request::Finish(Finish { failure, gone }) => {
                job.handle(Event::CommandFetches(command));
                job.handle(Event::Finish(failure));
                for link in gone.into_iter().filter_map(|node| job.link(node)) {
                    link.pipe.give_up(Loss::Gone("the owner has found its agent gone".into()));
                }
                job.until(Phase::Over).await;
                reply::<Finish>(&mut stream, Ok(self.status(&job))).await?;
            }
            Request::Erase(Erase { outcome }) => {
                job.handle(Event::Erase(outcome));
                self.agent.until_erased(&job).await;
                reply::<Erase>(&mut stream, Ok(())).await?;
            }
            Request::SendInput(SendInput) => {
                let input = job.input.get().ok_or(Refusal::NotStarted.into());
                let input = accept_call::<SendInput, _>(&mut stream, input).await?;
                input.fill_from(&mut stream).await?;
            }
            Request::Signal(Signal(number)) => {
                platform.signal(&job, number);
                reply::<Signal>(&mut stream, Ok(())).await?;
            }
            Request::Follow(from) => output::follow(&job, command, from, stream).await?,
            Request::Watch(Watch) => self.report_changes(&job, stream).await?,
            Request::GetAgentLog(GetAgentLog) => {
                // After this job the log is the next job's, which may have another owner.
                let log =
                    if job.phase() < Phase::Erased { Ok(self.agent.log.text()) } else { Err(Refusal::NoJob.into()) };
                reply::<GetAgentLog>(&mut stream, log).await?;
            }
            Request::OpenFiles(_) => {
                job.handle(Event::CommandFetches(command));
                platform.serve_files(&job, stream).await?;
            }
            request => platform.answer_owner(job, &self.connection.pipe, request, stream).await?,
        }
        Ok(())
    }

    async fn report_changes(&self, job: &Job<P::Local>, mut stream: Stream) -> Result<()> {
        reply::<Watch>(&mut stream, Ok(())).await?;
        let mut changes = job.changes();
        loop {
            changes.mark_unchanged();
            send(&mut stream, &self.status(job)).await?;
            changes.changed().await?;
        }
    }
}

async fn join<P: Platform>(platform: Rc<P>, job: Rc<Job<P::Local>>, plan: Plan) -> Result<Warnings> {
    let (roster, node) = plan.check(job.id, job.owner, job.key.public()).map_err(Refusal::Failed)?;
    let names = roster.nodes.iter().map(|node| node.name.clone()).collect();
    let membership = Membership { node, names, times: plan.times, is_mpirun: plan.is_mpirun };
    job.ask(|machine, _| machine.join(membership))?;
    job.admission.get_or_init(|| Admission { plan, roster, node });

    let prepare = async {
        let building = job.building.lock().await;
        job.ensure_not_over()?;
        let warnings = platform.prepare(&job).await?;
        drop(building);
        job.handle(Event::Prepared);
        if node > 0 {
            peers::link_to_first(&platform, &job).await?;
        }
        job.ensure_not_over()?;
        anyhow::Ok(Warnings(warnings))
    };
    prepare.await.inspect_err(|error| job.fail(format!("{error:#}")))
}

/// Returns once the program has started. If the owner leaves before that, it starts all the same.
async fn run<P: Platform>(job: &Job<P::Local>, request: Run) -> Result<()> {
    job.ask(|machine, now| machine.run(now))?;
    let mut input_limit = MAX_ATTACHED;
    if request.is_detached {
        job.output.send_modify(OutputLog::detach);
        input_limit = P::BUFFER_LIMIT;
    }
    let (queue, input) = InputQueue::new(input_limit);
    job.input.get_or_init(|| queue);

    let (started, result) = oneshot::channel();
    job.pending_start.set(Some(PendingStart { request, input, started }));
    match result.await {
        Ok(result) => result,
        // The job has ended first.
        Err(_) => Ok(job.ensure_not_over()?),
    }
}
