//! The owner's sessions with agents.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::join_all;
use secmpi_attest::{Record, Session, Start, Step, Verifier};
use secmpi_proto::control::{Attest, Claim, Erase, Forward, Leave, OwnerRequest};
use secmpi_proto::frame::receive;
use secmpi_proto::liveness::Loss;
use secmpi_proto::plan::{Facts, PortRange, Service, Times};
use secmpi_proto::request::{Call, Refusal};
use secmpi_proto::session::SessionKind;
use secmpi_proto::stdio::Bytes;
use secmpi_session::{CallError, Carrier, Connection, Incoming, Pipe, Stream, accept_call};
use secmpi_wire::{JobId, PublicKey, SigningKey};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::agent_sources::AgentSources;
use super::connector::{CONNECT_LIMIT, Connector};
use super::greeting::{ANSWER_LIMIT, no_answer};
use super::login::Logins;
use super::outside;
use super::route::Route;
use super::step::Steps;
use super::supervisors::Supervisors;
use crate::console::note;

/// How long a command that is leaving waits for an agent to confirm that it has read all.
const LEAVE_LIMIT: Duration = Duration::from_secs(2);

/// A session with one agent, as its owner.
#[derive(Clone)]
pub(crate) struct Link {
    pub connection: Connection,
    /// The key that the agent proved. Only attestation says whose it is.
    pub key: PublicKey,
    /// Where the agent has said that it listens, if it has.
    pub announced: Vec<SocketAddr>,
    owner: PublicKey,
    /// That of the session's first connection. Every later one must prove the same two keys.
    binding: [u8; 32],
}

/// Every session and login that was opened, so that all can be ended whatever became of the job.
pub(crate) struct Links {
    pub owner: Arc<SigningKey>,
    pub patience: u32,
    /// What local nodes may have this process connect to.
    pub allowed: Vec<Service>,
    /// Local nodes live while it is open, so each of their agents gets a copy.
    pub lifeline: Option<Arc<OwnedFd>>,
    connections: RefCell<Vec<Connection>>,
    logins: Logins,
    steps: Steps,
    supervisors: Option<Arc<Mutex<Supervisors>>>,
}

impl Links {
    pub fn new(owner: SigningKey) -> Self {
        Self {
            owner: Arc::new(owner),
            patience: Times::DEFAULT.patience,
            allowed: Vec::new(),
            lifeline: None,
            connections: RefCell::default(),
            logins: Logins::default(),
            steps: Steps::default(),
            supervisors: None,
        }
    }

    /// Sets how many logins may be under way at once.
    pub fn limit_logins(&mut self, at_once: u16) {
        self.logins = Logins::new(at_once);
    }

    /// Lets nodes copy the agent from each other. Each [`Self::claim`] must then be followed by [`Self::settle`].
    pub fn share_agent(&mut self) {
        self.logins.agent_sources = Some(AgentSources::default());
    }

    /// The node `name` is admitted with these facts, or will never be.
    pub fn settle(&self, name: &str, job: JobId, admitted: Option<&Facts>) {
        if let Some(sources) = &self.logins.agent_sources {
            sources.settle(name, job, admitted);
        }
    }

    /// When a node is out of reach, the supervisors of this cluster directory are asked whether its VM has stopped.
    pub fn consult_supervisors(&mut self, directory: Option<&Path>) {
        self.supervisors = directory.map(|directory| Arc::new(Mutex::new(Supervisors::of(directory))));
    }

    /// The addresses by which this machine knows a node.
    pub async fn outside_addresses(&self, name: &str, route: &Route) -> Vec<IpAddr> {
        let _turn = self.logins.turn().await;
        outside::addresses(name, route).await
    }

    fn connector(&self, name: &str, route: &Route) -> Connector {
        Connector {
            name: name.into(),
            route: route.clone(),
            owner: self.owner.clone(),
            logins: self.logins.clone(),
            steps: self.steps.clone(),
            supervisors: self.supervisors.clone(),
            announced: Arc::default(),
        }
    }

    /// Reaches an idle agent on the node `name`. One that is started for this may listen within `ports`.
    pub async fn open(&self, name: &str, route: &Route, ports: Option<PortRange>) -> Result<Link, Loss> {
        tracing::debug!(node = name, ?route, "reaching an agent");
        let connector = self.connector(name, route);
        let carrier = connector.start(ports, self.lifeline.clone()).await?;
        self.begin_session(connector, carrier).await
    }

    /// Reaches an idle agent, and takes it for a job.
    pub async fn claim(
        &self,
        name: &str,
        route: &Route,
        ports: Option<PortRange>,
        job: JobId,
    ) -> Result<(Link, Facts)> {
        let mut link = self.open(name, route, ports).await?;
        let mut claimed = link.connection.call(Claim { job }).await;
        // A standing agent has become free since the handshake, and has a new key that only a new session can prove.
        if matches!(claimed, Err(CallError::Refused(Refusal::KeyRetired))) {
            link = self.open(name, route, ports).await?;
            claimed = link.connection.call(Claim { job }).await;
        }
        Ok((link, claimed?))
    }

    /// Returns to the agent that has `key`, and has said that it listens at the addresses `announced`.
    pub async fn resume(
        &self,
        name: &str,
        route: &Route,
        key: PublicKey,
        announced: &[SocketAddr],
    ) -> Result<Link, Loss> {
        tracing::debug!(node = name, ?route, "returning to an agent");
        let connector = self.connector(name, route);
        connector.announced.get_or_init(|| announced.to_vec());
        let carrier = connector.resume(key).await?;
        self.begin_session(connector, carrier).await
    }

    async fn begin_session(&self, connector: Connector, carrier: Carrier) -> Result<Link, Loss> {
        let key = carrier.peer;
        let binding = carrier.binding;
        let name = connector.name.clone();
        let announced = connector.announced.get().cloned().unwrap_or_default();
        let is_local = matches!(connector.route, Route::Local { .. });
        let redial = move || {
            let connector = connector.clone();
            async move { connector.resume(key).await }.boxed()
        };
        let pipe = secmpi_session::dial(SessionKind::Streams, self.patience, Some(carrier), redial);
        pipe.until_up().await?;
        tracing::debug!(node = name, %key, "a session has begun");
        tokio::spawn(report_outages(name, pipe.clone(), self.patience));

        let (connection, incoming) = Connection::client(pipe);
        if is_local {
            tokio::spawn(forward_all(incoming, self.allowed.clone()));
        }
        self.connections.borrow_mut().push(connection.clone());
        Ok(Link { connection, key, announced, owner: self.owner.public(), binding })
    }

    /// Erases whatever job was claimed, where there is no record to come back with.
    pub async fn erase_claims(&self) {
        self.ask_those_up(|| Erase { outcome: None }, CONNECT_LIMIT).await;
    }

    /// Leaves the agents as they are. A login that is still needed goes on by itself.
    pub async fn leave(&self) {
        // Closing a session drops what its streams have not yet sent, such as a request that nobody waits for.
        self.ask_those_up(|| Leave, LEAVE_LIMIT).await;
        let connections = self.connections.take();
        connections.iter().for_each(|connection| connection.pipe.close("the owner left"));
        join_all(connections.iter().map(|connection| connection.pipe.released())).await;
    }

    /// Waits until the logins have ended, once no agent holds a job.
    pub async fn end_logins(&self) {
        self.logins.end().await;
    }

    async fn ask_those_up<R: Call>(&self, request: impl Fn() -> R, limit: Duration) {
        let connections = self.connections.borrow().clone();
        let ask = async |connection: &Connection| {
            let reply = tokio::select! {
                reply = timeout(limit, connection.call(request())) => reply,
                _ = connection.pipe.until_silent() => return,
            };
            match reply {
                Ok(Ok(_)) => {}
                Ok(Err(error)) => tracing::debug!(%error, "a last request has failed"),
                Err(_) => tracing::debug!("a last request got no answer"),
            }
        };
        join_all(connections.iter().map(ask)).await;
    }
}

async fn report_outages(name: String, pipe: Pipe, patience: u32) {
    let report = |is_silent| match (is_silent, pipe.last_connect_error()) {
        (true, Some(why)) => note(format_args!("{name} is silent ({why}); waiting up to {patience} s")),
        (true, None) => note(format_args!("{name} is silent; waiting up to {patience} s")),
        (false, _) => note(format_args!("{name} answers again")),
    };
    let loss = pipe.report_outages(report).await;
    tracing::debug!(node = name, ?loss, "a session has ended");
}

async fn forward_all(mut incoming: Incoming, allowed: Vec<Service>) {
    while let Some(stream) = incoming.recv().await {
        let allowed = allowed.clone();
        tokio::spawn(async move {
            if let Err(error) = forward(stream, &allowed).await {
                tracing::debug!("a connection of --allow has failed: {error:#}");
            }
        });
    }
}

async fn forward(mut stream: Stream, allowed: &[Service]) -> Result<()> {
    let OwnerRequest::Forward(Forward(index)) = receive(&mut stream).await?;
    let connect = async {
        let service = allowed.get(index).context("that service is not allowed")?;
        anyhow::Ok(TcpStream::connect((service.host.as_str(), service.port)).await?)
    };
    let mut outside = accept_call::<Forward, _>(&mut stream, connect.await).await?;
    tokio::io::copy_bidirectional(&mut stream, &mut outside).await?;
    Ok(())
}

impl Link {
    /// What this session's evidence must be bound to.
    pub fn session(&self, job: JobId) -> Session {
        Session { job, owner: self.owner, node: self.key, exporter: self.binding }
    }

    /// Carries one step of attestation. It needs no claim on the node.
    pub async fn ask(&self, job: JobId, request: &secmpi_attest::Request) -> Result<secmpi_attest::Response> {
        let request = Attest { job, request: Bytes(request.to_bytes()) };
        let response = timeout(ANSWER_LIMIT, self.connection.call(request)).await.map_err(|_| no_answer())??;
        Ok(secmpi_attest::Response::from_bytes(&response.0)?)
    }

    /// Has the node's fresh evidence appraised. The verifier may wait for a service, so it runs off this thread.
    pub async fn attest(&self, verifier: &Verifier, name: &str, job: JobId, start: Start) -> Result<Record> {
        let (own, node, session) = (verifier.clone(), name.to_owned(), self.session(job));
        let mut request = spawn_blocking(move || own.begin(&node, &session, start)).await??;
        loop {
            let (own, node, response) = (verifier.clone(), name.to_owned(), self.ask(job, &request).await?);
            match spawn_blocking(move || own.advance(&node, &response)).await?? {
                Step::Ask(next) => request = next,
                Step::Admitted(record) => return Ok(*record),
            }
        }
    }
}
