//! Linux, as a platform for a job.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use secmpi_attest::{Attester, Session};
use secmpi_node_runtime::{Binding, Input, Platform, refuse};
use secmpi_proto::control::{Mount, Program, Request, Resize, SealAtEnd, Snapshot};
use secmpi_proto::distribution::{CopyFiles, JoinByDigest};
use secmpi_proto::fabric::{ListFabrics, OpenFabric};
use secmpi_proto::peer::{ConnectToAgent, ConnectToDaemon, PeerRequest, StartDaemon};
use secmpi_proto::plan::{Facts, Plan};
use secmpi_proto::request::Refusal;
use secmpi_proto::session::SessionKind;
use secmpi_proto::status::Status;
use secmpi_proto::stdio::{Bytes, WindowSize};
use secmpi_proto::vm_host::AdmitHost;
use secmpi_session::{Dial, Pipe, Stream, reply};
use secmpi_wire::PublicKey;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::{spawn_blocking, spawn_local};

use crate::job::{
    Job, Resources, carrier, daemons, deputy, exec, files, host_link, join, peers, plan_copy, program, remote_shell,
    seal, sync, volume,
};
use crate::runtime::prefix;
use crate::settings::Settings;
use crate::{facts, own_files};

pub(crate) struct Linux {
    settings: Settings,
    attester: Arc<Attester>,
    /// Where the agent listens, once it does.
    pub port: Cell<u16>,
}

impl Linux {
    pub fn new(settings: Settings) -> Result<Self> {
        secmpi_sandbox::raise_file_limit();
        let attester = Attester::new(&settings.owners, settings.start, settings.tpm.as_deref())?;
        Ok(Self { settings, attester: Arc::new(attester), port: Cell::new(0) })
    }
}

impl Platform for Linux {
    type Local = Resources;

    const BUFFER_LIMIT: usize = 256 << 20;
    const MAX_HANDSHAKES: usize = 256;
    const LINK_LIMIT: Duration = Duration::from_secs(25);

    async fn attest(&self, binding: Binding, request: Bytes) -> Result<Bytes> {
        let Binding { job, owner, node, exporter } = binding;
        let session = Session { job, owner, node, exporter };
        let request = secmpi_attest::Request::from_bytes(&request.0)?;
        let attester = self.attester.clone();
        Ok(Bytes(spawn_blocking(move || attester.answer(&session, &request).to_bytes()).await?))
    }

    async fn describe(&self, _key: PublicKey) -> Result<(Facts, Resources)> {
        ensure!(std::env::current_exe()?.exists(), "secmpi was replaced on this node: restart secmpi-agent");
        let ability = secmpi_sandbox::probe(&self.settings.user).await?;
        let facts = facts::gather(self.port.get(), &ability, self.settings.runtime_dir.as_deref())?;
        Ok((facts, Resources::new(self.attester.clone(), ability.isolation)))
    }

    async fn prepare(&self, job: &Rc<Job>) -> Result<Vec<String>> {
        join::prepare(job, &self.settings).await
    }

    async fn send_own_file(&self, job: &Job, stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
        ensure!(job.admission().is_err(), "every node of the job has its agent");
        own_files::send(job.id, &prefix()?, stream).await
    }

    async fn fetch_plan(&self, job: &Job, request: JoinByDigest) -> Option<Plan> {
        let plan = plan_copy::fetch(job, request).await;
        plan.inspect_err(|error| tracing::warn!(%error, "cannot get the plan from the first node")).ok()
    }

    fn dial_first_node(&self, job: &Job) -> Result<impl Dial> {
        Ok(peers::dialler(job, 0)?.into_dial())
    }

    fn advice_for_link(&self, first_port: u16) -> String {
        format!("open TCP port {first_port} between the nodes")
    }

    async fn start(&self, job: &Rc<Job>, program: Program, terminal: Option<WindowSize>, input: Input) -> Result<()> {
        program::start(job, program, terminal, input).await
    }

    fn signal(&self, job: &Job, number: i32) {
        program::signal(job, number);
    }

    async fn terminate(&self, job: &Job, is_signalled: bool) -> Result<()> {
        program::terminate(job, is_signalled).await
    }

    async fn kill_all(&self, job: &Job) {
        job.local.kill_all().await;
    }

    async fn erase(&self, job: &Job) {
        job.local.erase().await;
    }

    async fn serve_files(&self, job: &Job, stream: Stream) -> Result<()> {
        files::serve(job, stream).await
    }

    fn measure(&self, job: &Job, status: &mut Status) {
        job.local.measure(status);
    }

    async fn answer_owner(&self, job: Rc<Job>, owner: &Pipe, request: Request, mut stream: Stream) -> Result<()> {
        match request {
            Request::Exec(request) => exec::serve(&job, request, stream).await?,
            Request::CopyFiles(request) => {
                reply::<CopyFiles>(&mut stream, files::copy_from_peer(&job, request).await).await?
            }
            Request::Resize(Resize(size)) => reply::<Resize>(&mut stream, program::resize(&job, size)).await?,
            Request::Mount(Mount { ticket }) => reply::<Mount>(&mut stream, volume::mount(&job, ticket).await).await?,
            Request::ServeStore(request) => volume::use_owners_store(&job, owner, request, stream).await?,
            Request::Snapshot(Snapshot) => {
                // In a task of its own, so that the snapshot is completed even if the owner leaves.
                let snapshot = spawn_local(volume::take_last_snapshot(job)).await?;
                reply::<Snapshot>(&mut stream, snapshot).await?;
            }
            Request::SealAtEnd(request) => reply::<SealAtEnd>(&mut stream, seal::prepare(&job, request).await).await?,
            Request::AdmitHost(request) => {
                reply::<AdmitHost>(&mut stream, host_link::admit(&job, request, self.settings.start).await).await?
            }
            Request::ListFabrics(request) => {
                reply::<ListFabrics>(&mut stream, carrier::list(&self.settings.user, request).await).await?
            }
            Request::OpenFabric(request) => {
                reply::<OpenFabric>(&mut stream, carrier::open(&job, &self.settings.user, request).await).await?
            }
            other => refuse(stream, Refusal::Unsupported(format!("this node takes no {}", other.name()))).await?,
        }
        Ok(())
    }

    async fn answer_peer(
        self: Rc<Self>,
        job: Rc<Job>,
        from: usize,
        request: PeerRequest,
        stream: Stream,
    ) -> Result<()> {
        match request {
            PeerRequest::StartDaemon(StartDaemon(line)) => daemons::run(&job, line, stream).await,
            PeerRequest::RemoteShell(request) => remote_shell::serve(&job, request, stream).await,
            PeerRequest::ConnectToDaemon(ConnectToDaemon(port)) => daemons::connect(&job, port, stream).await,
            PeerRequest::ConnectToAgent(ConnectToAgent(node)) => peers::relay(self, job, node, stream).await,
            PeerRequest::GetPlan(_) => plan_copy::serve(&job, stream).await,
            PeerRequest::ReadFiles(_) => files::serve(&job, stream).await,
            PeerRequest::OpenSync(_) => sync::serve(&job, stream).await,
            PeerRequest::OpenVolume(_) => volume::serve(&job, from, stream).await,
            _ => refuse(stream, Refusal::Unsupported("mpirun starts the ranks on this node".into())).await,
        }
    }

    fn take_peer_session(&self, job: &Rc<Job>, from: usize, kind: SessionKind, pipe: Pipe, exporter: [u8; 32]) {
        match kind {
            SessionKind::Attestation => job.spawn("evidence", deputy::answer(job.clone(), pipe, exporter)),
            _ => peers::serve_packets(job, from, pipe),
        }
    }
}
