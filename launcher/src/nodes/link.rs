//! The owner's sessions with agents.

use std::cell::RefCell;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::join_all;
use secmpi_attest::{Record, Session, Start, Step, Verifier};
use secmpi_proto::control::{Bytes, JobRequest, OwnerRequest, Request};
use secmpi_proto::frame::receive;
use secmpi_proto::plan::{Service, Times};
use secmpi_proto::session::Kind;
use secmpi_session::{ConnectError, Connection, Health, Incoming, Pipe, Stream, begin};
use secmpi_wire::{JobId, PublicKey, SigningKey};
use tokio::net::TcpStream;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::greeting::{ANSWER_LIMIT, no_answer};
use super::login::Logins;
use super::outside;
use super::route::{Purpose, Route};
use super::step::Steps;
use super::way::{CONNECT_LIMIT, Way};
use crate::console::note;

/// Lets what the streams have queued reach their sessions.
const SETTLE: Duration = Duration::from_millis(5);

/// A session with one agent, as its owner.
#[derive(Clone)]
pub(crate) struct Link {
    pub connection: Connection,
    /// The key that the agent proved. Only attestation says whose it is.
    pub key: PublicKey,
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
        }
    }

    /// Sets how many logins may be under way at once.
    pub fn limit_logins(&mut self, at_once: u16) {
        self.logins = Logins::new(at_once);
    }

    /// The addresses by which this machine knows a node.
    pub async fn outside_addresses(&self, name: &str, route: &Route) -> Vec<IpAddr> {
        let _turn = self.logins.turn().await;
        outside::addresses(name, route).await
    }

    /// Reaches the agent of the node `name`, and starts it first if the route says so.
    pub async fn open(&self, name: &str, route: &Route, purpose: Purpose) -> Result<Link, ConnectError> {
        let (owner, logins, steps) = (self.owner.clone(), self.logins.clone(), self.steps.clone());
        let way = Way { name: name.into(), route: route.clone(), owner, logins, steps, announced: Arc::default() };
        let carrier = way.clone().connect(purpose, self.lifeline.clone()).await?;
        let (key, binding) = (carrier.peer, carrier.binding);
        let again = move || way.clone().connect(Purpose::Resume { key }, None).boxed();
        let pipe = secmpi_session::dial(Kind::Streams, self.patience, Some(carrier), again);
        pipe.until(|health| *health == Health::Up).await.map_err(|end| ConnectError::Unreachable(end.to_string()))?;
        tokio::spawn(report_outages(name.to_owned(), pipe.clone(), self.patience));
        let (connection, incoming) = Connection::client(pipe);
        if matches!(route, Route::Local { .. }) {
            tokio::spawn(forward_all(incoming, self.allowed.clone()));
        }
        self.connections.borrow_mut().push(connection.clone());
        Ok(Link { connection, key, owner: self.owner.public(), binding })
    }

    /// Erases whatever job was claimed, and waits until the logins have ended.
    pub async fn end(&self) {
        let mut connections = self.connections.borrow().clone();
        connections.retain(|connection| connection.pipe.is_up());
        let erase = Request::Job(JobRequest::Erase);
        join_all(connections.iter().map(|connection| timeout(CONNECT_LIMIT, connection.call::<()>(&erase)))).await;
        self.leave().await;
        self.logins.end().await;
    }

    /// Leaves the agents as they are. A login that is still needed goes on by itself.
    pub async fn leave(&self) {
        tokio::time::sleep(SETTLE).await;
        let connections = self.connections.take();
        connections.iter().for_each(|connection| connection.pipe.close("the owner left"));
        join_all(connections.iter().map(|connection| connection.pipe.released())).await;
    }
}

async fn report_outages(name: String, pipe: Pipe, patience: u32) {
    let report = |is_silent| match (is_silent, pipe.last_miss()) {
        (true, Some(why)) => note(format_args!("{name} is silent ({why}); waiting up to {patience} s")),
        (true, None) => note(format_args!("{name} is silent; waiting up to {patience} s")),
        (false, _) => note(format_args!("{name} answers again")),
    };
    pipe.report_outages(report).await;
}

async fn forward_all(mut incoming: Incoming, allowed: Vec<Service>) {
    while let Some(stream) = incoming.recv().await {
        tokio::spawn(forward(stream, allowed.clone()));
    }
}

async fn forward(mut stream: Stream, allowed: Vec<Service>) -> Result<()> {
    let OwnerRequest::Forward(index) = receive(&mut stream).await?;
    let connect = async {
        let service = allowed.get(index).context("that service is not allowed")?;
        anyhow::Ok(TcpStream::connect((service.host.as_str(), service.port)).await?)
    };
    let mut outside = begin(&mut stream, connect.await).await?;
    Ok(tokio::io::copy_bidirectional(&mut stream, &mut outside).await.map(drop)?)
}

impl Link {
    /// What this session's evidence must be bound to.
    pub fn session(&self, job: JobId) -> Session {
        Session { job, owner: self.owner, node: self.key, exporter: self.binding }
    }

    /// Carries one step of attestation. It needs no claim on the node.
    pub async fn ask(&self, job: JobId, request: &secmpi_attest::Request) -> Result<secmpi_attest::Response> {
        let request = Request::Attest { job, request: Bytes(request.to_bytes()) };
        let (response, _) =
            timeout(ANSWER_LIMIT, self.connection.call::<Bytes>(&request)).await.map_err(|_| no_answer())??;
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
