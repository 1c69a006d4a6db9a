//! A Kitten VM, as a platform for a job.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use secmpi_attest::{Response, Session};
use secmpi_node::Observation;
use secmpi_node_runtime::{Binding, HANDSHAKE_LIMIT, Input, Platform, refuse};
use secmpi_proto::control::{OpenFiles, Program, Request};
use secmpi_proto::launch::Launch;
use secmpi_proto::liveness::Loss;
use secmpi_proto::peer::PeerRequest;
use secmpi_proto::plan::{Facts, Plan};
use secmpi_proto::request::Refusal;
use secmpi_proto::session::SessionKind;
use secmpi_proto::status::Status;
use secmpi_proto::stdio::{Bytes, WindowSize};
use secmpi_session::{Dial, Pipe, Stream, accept_call};
use secmpi_stream::Address;
use secmpi_wire::PublicKey;
use tokio::time::timeout;

use crate::files::Files;
use crate::job::{Job, Resources, Workspace};
use crate::rank::Vm;
use crate::{host, launch, staging};

const NO_SHELL: &str = "a Kitten VM has no shell: use `secmpi run`";

/// Answers a verifier's request that came on this session.
pub type Attest = Box<dyn Fn(&Session, &secmpi_attest::Request) -> Response>;

pub(crate) struct Kitten {
    pub vm: Rc<Vm>,
    pub attest: Attest,
}

fn check_plan(plan: &Plan) -> Result<()> {
    ensure!(plan.is_mpirun, Refusal::Unsupported(NO_SHELL.into()));
    let has_way_out = !plan.ways_out.allowed.is_empty() || !plan.ways_out.shared.is_empty();
    let has_linux_option = has_way_out || plan.volume.is_some() || plan.mpirun.is_some() || plan.ports.is_some();
    let refusal = "a Kitten VM takes no --volume, --allow, --share, --mpirun or --ports";
    ensure!(!has_linux_option, Refusal::Unsupported(refusal.into()));
    Ok(())
}

impl Platform for Kitten {
    type Local = Resources;

    /// It is in the agent's own memory, which is small.
    const BUFFER_LIMIT: usize = 4 << 20;
    const MAX_HANDSHAKES: usize = 64;
    const LINK_LIMIT: Duration = HANDSHAKE_LIMIT;

    async fn attest(&self, binding: Binding, request: Bytes) -> Result<Bytes> {
        let Binding { job, owner, node, exporter } = binding;
        let session = Session { job, owner, node, exporter };
        let request = secmpi_attest::Request::from_bytes(&request.0)?;
        Ok(Bytes((self.attest)(&session, &request).to_bytes()))
    }

    async fn describe(&self, key: PublicKey) -> Result<(Facts, Resources)> {
        // No two VMs share a kernel, so the key can stand for the ID of one.
        let facts = Facts { boot_id: key.to_string(), processors: 1, ..Facts::default() };
        Ok((facts, Resources::new(self.vm.clone())))
    }

    async fn prepare(&self, job: &Rc<Job>) -> Result<Vec<String>> {
        let plan = &job.admission()?.plan;
        check_plan(plan)?;
        let addresses = plan.nodes.iter().map(|node| Address::from_ip(node.addresses.first()?.ip));
        let addresses = addresses.collect::<Option<_>>();
        let addresses = addresses.context("the job has a node that is no Kitten VM of this cluster")?;

        self.vm.clear_frames();
        let files = Rc::new(RefCell::new(Files::new(self.vm.pool, plan.made)));
        job.local.workspace.get_or_init(|| Workspace { addresses, files });
        job.observe(Observation::UsesPrivateDirectory);
        if plan.attestation.is_some() {
            let why =
                "Kitten VMs cannot reach the attestation service, so only a command that is attached attests them";
            job.observe(Observation::Unattested(Some(why.into())));
        }
        Ok(Vec::new())
    }

    fn dial_first_node(&self, job: &Job) -> Result<impl Dial> {
        let frames = self.vm.frames.clone();
        let address = job.local.workspace()?.addresses[0];
        let own_key = job.key.clone();
        let first_key = job.admission()?.roster.nodes[0].key;
        Ok(move || {
            let connection = frames.connect(address);
            let handshake = secmpi_session::connect(connection, own_key.clone(), move |peer| *peer == first_key);
            let no_answer = |_| Err(Loss::Unreachable("no answer".into()));
            timeout(HANDSHAKE_LIMIT, handshake).map(move |result| result.unwrap_or_else(no_answer)).boxed()
        })
    }

    fn advice_for_link(&self, _first_port: u16) -> String {
        "see `secmpi vm list` for whether it runs".into()
    }

    async fn start(&self, job: &Rc<Job>, program: Program, _terminal: Option<WindowSize>, input: Input) -> Result<()> {
        match program {
            Program::Mpirun(arguments) => launch::start(job, &arguments, input).await,
            Program::Shell(_) => Err(Refusal::Unsupported(NO_SHELL.into()).into()),
        }
    }

    fn signal(&self, job: &Job, number: i32) {
        job.local.signals.send_replace(number);
    }

    /// A rank runs no signal handler, so `SIGTERM` ends it at once.
    async fn terminate(&self, job: &Job, _is_signalled: bool) -> Result<()> {
        self.kill_all(job).await;
        Ok(())
    }

    async fn kill_all(&self, job: &Job) {
        job.local.rank.take();
        // As the rank is dropped it reports its last bytes, and another task counts them.
        tokio::task::yield_now().await;
    }

    /// The job's pages are wiped as they go back to the pool.
    async fn erase(&self, job: &Job) {
        job.local.rank.take();
        if let Some(workspace) = job.local.workspace.get() {
            workspace.files.borrow_mut().clear();
        }
        self.vm.clear_frames();
    }

    async fn serve_files(&self, job: &Job, mut stream: Stream) -> Result<()> {
        let workspace = accept_call::<OpenFiles, _>(&mut stream, job.local.workspace()).await?;
        staging::serve(&workspace.files, &mut stream).await
    }

    fn measure(&self, job: &Job, status: &mut Status) {
        status.traffic.sectcp = job.local.sectcp_bytes.get();
    }

    async fn answer_owner(&self, _job: Rc<Job>, _owner: &Pipe, _request: Request, stream: Stream) -> Result<()> {
        let refusal = "a Kitten VM runs its rank alone, without a shell, a terminal or a volume";
        refuse(stream, Refusal::Unsupported(refusal.into())).await
    }

    async fn answer_peer(
        self: Rc<Self>,
        job: Rc<Job>,
        _from: usize,
        request: PeerRequest,
        mut stream: Stream,
    ) -> Result<()> {
        let PeerRequest::Launch(launch) = request else {
            return refuse(stream, Refusal::Unsupported(format!("a Kitten VM takes no {}", request.name()))).await;
        };
        let started = accept_call::<Launch, _>(&mut stream, host::start(&job, launch, None)).await?;
        host::attend(job, started, stream).await
    }

    fn take_peer_session(&self, _job: &Rc<Job>, _from: usize, _kind: SessionKind, pipe: Pipe, _exporter: [u8; 32]) {
        pipe.close("a Kitten VM has no session with a peer but its link");
    }
}
