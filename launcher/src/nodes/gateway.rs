//! The owner's one login to a cluster.
//!
//! A *keeper* process holds that login, and joins each connection to its socket to a stream of the gateway at the other
//! end. So all commands that run at one time share the login, and a second factor is asked for once.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use secmpi_proto::frame::{receive, send};
use secmpi_proto::gateway::{GatewayRequest, OpenStore};
use secmpi_proto::request::{Call, Reply};
use secmpi_store::ssh::SshPlace;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::process::{ChildStdin, Command};
use tokio::time::timeout;

use super::remote_shell::RemoteShell;
use crate::{hosts, lock_file};

/// How long another's login is waited for. That may have to ask for a password, and then send the agent.
const TURN_LIMIT: Duration = Duration::from_secs(300);
/// After a login has failed, the next waits. The pause doubles within these bounds.
const MIN_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// Sites lock an account out that keeps failing to authenticate, as a process does that cannot ask for a second factor.
const PAUSE_AFTER_DENIAL: Duration = Duration::from_secs(1800);

/// What this process knows of each gateway, by its socket's name.
static USED: Mutex<BTreeMap<String, Usage>> = Mutex::new(BTreeMap::new());

struct Usage {
    gateway: Gateway,
    /// A keeper's name, and a connection that keeps it from ending for as long as this process lives.
    hold: Option<(KeeperName, std::os::unix::net::UnixStream)>,
    failure: Option<Failure>,
}

struct Failure {
    why: String,
    when: Instant,
    pause: Duration,
}

/// Random. It is the first that a keeper sends on each connection.
pub(super) type KeeperName = [u8; 16];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Gateway {
    /// `[USER@]HOST`.
    pub destination: String,
    /// Such as `ssh HOST`.
    pub(super) login: Vec<String>,
    /// The agent's path on the cluster. Without one, the agent from here is sent.
    pub(super) agent: Option<String>,
}

/// Where a keeper listens.
pub(super) struct SocketPath {
    pub path: PathBuf,
    /// A socket's path must be short, so it leads through this descriptor.
    _directory: File,
}

impl Gateway {
    pub fn new(destination: &str, rsh: Option<&str>, agent: Option<&str>) -> Result<Self> {
        let hosts = hosts::from_list(destination)?;
        ensure!(hosts.len() == 1 && hosts[0].slots.is_none(), "name one login node, as [USER@]HOST");
        let login = RemoteShell::from_option(rsh)?.login_to(&hosts[0]);
        Ok(Self { destination: destination.into(), login, agent: agent.map(String::from) })
    }

    /// The login that this process already uses for `destination`, or else plain ssh.
    pub fn to(destination: &str) -> Result<Self> {
        let known = used().values().map(|usage| &usage.gateway).find(|known| known.destination == destination).cloned();
        known.map_or_else(|| Self::new(destination, None, None), Ok)
    }

    /// If the gateway has refused, the error is a [`secmpi_proto::request::Refusal`]. Otherwise the login has failed.
    pub async fn call<R: Call<Message = GatewayRequest>>(&self, request: R) -> Result<R::Reply>
    where
        GatewayRequest: From<R>,
    {
        Ok(self.exchange(request.into()).await?.0)
    }

    /// The same, for a request after whose reply more follows.
    pub async fn open(&self, request: impl Into<GatewayRequest>) -> Result<UnixStream> {
        let ((), stream) = self.exchange(request.into()).await?;
        Ok(stream)
    }

    async fn exchange<T: serde::de::DeserializeOwned>(&self, request: GatewayRequest) -> Result<(T, UnixStream)> {
        let mut stream = self.connect().await?;
        let broken = |_| anyhow!("the login to {} has broken", self.destination);
        send(&mut stream, &request).await.map_err(broken)?;
        let reply: Reply<T> = receive(&mut stream).await.map_err(broken)?;
        Ok((reply?, stream))
    }

    async fn connect(&self) -> Result<UnixStream> {
        if let Some(stream) = self.connect_to_keeper().await? {
            return Ok(stream);
        }
        let turn = lock_file::open(&lock_file::private_directory("logins")?.join(self.name()? + ".lock"))?;
        let waited = timeout(TURN_LIMIT, lock_file::lock(&turn)).await;
        waited
            .ok()
            .with_context(|| format!("another secmpi command is still logging in to {}", self.destination))??;
        // Whoever had the turn before may have logged in.
        if let Some(stream) = self.connect_to_keeper().await? {
            return Ok(stream);
        }
        let _keeps_it_waiting = self.log_in().await?;
        self.connect_to_keeper().await?.with_context(|| format!("the login to {} has broken", self.destination))
    }

    /// `None` if no keeper runs.
    async fn connect_to_keeper(&self) -> Result<Option<UnixStream>> {
        let socket = self.socket()?;
        loop {
            let Ok(mut stream) = UnixStream::connect(&socket.path).await else { return Ok(None) };
            let Ok(keeper) = receive::<KeeperName>(&mut stream).await else { return Ok(None) };
            if self.with_usage(|usage| usage.hold.as_ref().is_some_and(|(held, _)| *held == keeper))? {
                return Ok(Some(stream));
            }
            let hold = (keeper, stream.into_std()?);
            self.with_usage(|usage| {
                usage.hold = Some(hold);
                usage.failure = None;
            })?;
        }
    }

    /// Starts a keeper, unless the last attempt failed a moment ago.
    async fn log_in(&self) -> Result<ChildStdin> {
        let recent = self.with_usage(|usage| {
            usage.failure.as_ref().filter(|last| last.when.elapsed() < last.pause).map(|last| last.why.clone())
        })?;
        if let Some(why) = recent {
            bail!(why);
        }
        let error = match self.start_keeper().await {
            Ok(input) => return Ok(input),
            Err(error) => error,
        };
        let why = format!("cannot reach {}: {error:#}", self.destination);
        self.with_usage(|usage| {
            let doubled = usage.failure.as_ref().map_or(MIN_PAUSE, |last| (last.pause * 2).min(MAX_PAUSE));
            let pause = if why.contains("Permission denied") { PAUSE_AFTER_DENIAL } else { doubled };
            usage.failure = Some(Failure { why: why.clone(), when: Instant::now(), pause });
        })?;
        bail!(why)
    }

    /// The keeper stays at least until its input, which is returned, is closed.
    async fn start_keeper(&self) -> Result<ChildStdin> {
        tracing::debug!(login = ?self.login, "logging in");
        let mut command = Command::new(std::env::current_exe()?);
        let mut keeper =
            command.arg("keep-login").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let mut input = keeper.stdin.take().expect("it was asked for");
        let mut output = keeper.stdout.take().expect("it was asked for");
        send(&mut input, self).await?;
        let answer: Result<(), String> = receive(&mut output).await.context("the login was interrupted")?;
        answer.map_err(anyhow::Error::msg)?;
        Ok(input)
    }

    /// A home may be shared by machines, and commands of two builds cannot share a gateway.
    fn name(&self) -> Result<String> {
        let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let identity = serde_json::to_vec(&(self, machine, env!("CARGO_PKG_VERSION"), crate::install::prefix()?))?;
        Ok(hex::encode(&secmpi_wire::sha256(&identity)[..16]))
    }

    pub(super) fn socket(&self) -> Result<SocketPath> {
        let directory = File::open(lock_file::private_directory("logins")?)?;
        let path = format!("/proc/self/fd/{}/{}", directory.as_raw_fd(), self.name()?).into();
        Ok(SocketPath { path, _directory: directory })
    }

    fn with_usage<T>(&self, work: impl FnOnce(&mut Usage) -> T) -> Result<T> {
        let unused = || Usage { gateway: self.clone(), hold: None, failure: None };
        Ok(work(used().entry(self.name()?).or_insert_with(unused)))
    }
}

fn used() -> MutexGuard<'static, BTreeMap<String, Usage>> {
    USED.lock().expect("nothing panics while it holds the gateways")
}

/// The way to an `ssh://` store.
pub(crate) fn open_store(place: SshPlace) -> LocalBoxFuture<'static, Result<UnixStream>> {
    async move { Gateway::to(&place.destination)?.open(OpenStore { path: place.path, is_new: false }).await }
        .boxed_local()
}

/// Makes the directory of a new `ssh://` store. This blocks, and cannot be called from within an async runtime.
pub(crate) fn make_store(place: &SshPlace) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let request = OpenStore { path: place.path.clone(), is_new: true };
    runtime.block_on(Gateway::to(&place.destination)?.open(request)).map(drop)
}
