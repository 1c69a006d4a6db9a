//! What a kind of node must supply: evidence, a place for the job, its processes, and its files.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use secmpi_proto::control::{Program, Request};
use secmpi_proto::distribution::JoinByDigest;
use secmpi_proto::frame::send;
use secmpi_proto::peer::PeerRequest;
use secmpi_proto::plan::{Facts, Plan};
use secmpi_proto::request::{Refusal, Reply};
use secmpi_proto::session::SessionKind;
use secmpi_proto::status::Status;
use secmpi_proto::stdio::{Bytes, WindowSize};
use secmpi_session::{CallError, Dial, Pipe, Stream};
use secmpi_wire::{JobId, PublicKey};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::input::Input;
use crate::job::Job;

/// What evidence is bound to. The node fills this in from its own view of the connection.
#[derive(Clone, Copy)]
pub struct Binding {
    pub job: JobId,
    pub owner: PublicKey,
    pub node: PublicKey,
    /// TLS's exporter for the session's first connection.
    pub exporter: [u8; 32],
}

/// The platform reports what happens to the job's processes with [`Job::handle`].
#[allow(async_fn_in_trait, reason = "the futures stay on one thread")]
pub trait Platform: 'static {
    /// What the platform keeps for one job.
    type Local: 'static;

    /// The most memory that the program's output may take, and likewise a detached program's input.
    const BUFFER_LIMIT: usize;
    /// The unfinished handshakes that a node has room for, beside those that the nodes of its job may need.
    const MAX_HANDSHAKES: usize;
    /// How long a node tries to reach the first node, before the job starts.
    const LINK_LIMIT: Duration;

    /// Answers one of a verifier's requests.
    async fn attest(&self, binding: Binding, request: Bytes) -> Result<Bytes>;

    /// Describes the node to an owner who is claiming it. `key` is the node's key for that job.
    async fn describe(&self, key: PublicKey) -> Result<(Facts, Self::Local)>;

    /// Makes the job's place on this node, from [`Job::admission`]. Returns warnings for the owner.
    async fn prepare(&self, job: &Rc<Job<Self::Local>>) -> Result<Vec<String>>;

    /// Answers a connection that begins with [`secmpi_proto::login::GET_FILE`], and has proved nothing.
    async fn send_own_file(&self, _job: &Job<Self::Local>, _stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
        Ok(())
    }

    /// Gets the plan from the first node. Without it, the owner sends the plan itself.
    async fn fetch_plan(&self, _job: &Job<Self::Local>, _request: JoinByDigest) -> Option<Plan> {
        None
    }

    /// The way to the first node's agent.
    fn dial_first_node(&self, job: &Job<Self::Local>) -> Result<impl Dial>;

    /// What the owner can do if the first node, whose agent has this port, cannot be reached.
    fn advice_for_link(&self, first_port: u16) -> String;

    /// Starts the program. The platform passes its output to [`Job::write_output`], and reports its exit.
    async fn start(
        &self,
        job: &Rc<Job<Self::Local>>,
        program: Program,
        terminal: Option<WindowSize>,
        input: Input,
    ) -> Result<()>;

    /// A program that has ended ignores the signal.
    fn signal(&self, job: &Job<Self::Local>, number: i32);

    /// Gives every process `SIGTERM`, unless it `is_signalled` already. Returns when they have all ended.
    async fn terminate(&self, job: &Job<Self::Local>, is_signalled: bool) -> Result<()>;

    /// Returns when no process is left. The job's files stay.
    async fn kill_all(&self, job: &Job<Self::Local>);

    /// Returns when nothing of the job is left.
    async fn erase(&self, job: &Job<Self::Local>);

    /// Answers [`secmpi_proto::control::OpenFiles`], and serves the job's files on the stream.
    async fn serve_files(&self, job: &Job<Self::Local>, stream: Stream) -> Result<()>;

    /// Adds to a status what only the platform can measure.
    fn measure(&self, job: &Job<Self::Local>, status: &mut Status);

    /// Answers or refuses a request that not every platform can serve. It came from the session `owner`.
    async fn answer_owner(
        &self,
        job: Rc<Job<Self::Local>>,
        owner: &Pipe,
        request: Request,
        stream: Stream,
    ) -> Result<()>;

    /// The same, for a request from the node of index `from`.
    async fn answer_peer(
        self: Rc<Self>,
        job: Rc<Job<Self::Local>>,
        from: usize,
        request: PeerRequest,
        stream: Stream,
    ) -> Result<()>;

    /// Takes a session that another node has begun, and that is not its link to the first node.
    fn take_peer_session(
        &self,
        job: &Rc<Job<Self::Local>>,
        from: usize,
        kind: SessionKind,
        pipe: Pipe,
        exporter: [u8; 32],
    );
}

/// Refuses a request of any type, since a refusal is encoded in the same way for all. It is returned as an error too.
pub async fn refuse(mut stream: Stream, refusal: Refusal) -> Result<()> {
    send(&mut stream, &Reply::<()>::Err(refusal.clone())).await?;
    Err(CallError::Refused(refusal).into())
}
