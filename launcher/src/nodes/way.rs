//! Making one connection to an agent.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select_ok;
use secmpi_proto::control::AGENT_PORT;
use secmpi_proto::login::Announcement;
use secmpi_session::{Carrier, ConnectError};
use secmpi_wire::{PublicKey, SigningKey};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio::time::timeout;

use super::greeting::{ANSWER_LIMIT, no_answer};
use super::login::Logins;
use super::route::{Purpose, Route};
use super::step::Steps;

pub(super) const CONNECT_LIMIT: Duration = Duration::from_secs(20);
/// For an agent's own port, where a login is the other way. A firewall may drop what goes there.
const DIRECT_LIMIT: Duration = Duration::from_secs(5);

/// All that it takes to make a connection to one agent.
#[derive(Clone)]
pub(super) struct Way {
    pub name: String,
    pub route: Route,
    pub owner: Arc<SigningKey>,
    pub logins: Logins,
    pub steps: Steps,
    /// Where the agent listens, if it has said so.
    pub announced: Arc<OnceLock<Vec<SocketAddr>>>,
}

impl Way {
    pub async fn connect(self, purpose: Purpose, lifeline: Option<Arc<OwnedFd>>) -> Result<Carrier, ConnectError> {
        let (owner, route) = (self.owner.public(), self.route.clone());
        let unusable = |error: anyhow::Error| ConnectError::Unreachable(format!("{error:#}"));
        let Announcement { key, addresses, .. } = match (&self.route, purpose) {
            (Route::Standing { address }, Purpose::NewJob { .. }) => {
                return self.greet(dial(address).await?, None).await;
            }
            (Route::Standing { address }, Purpose::Resume { key }) => {
                return self.greet(dial(address).await?, Some(key)).await;
            }
            (_, Purpose::Resume { key }) => return self.resume(key).await,
            (Route::Slurm { host, part, .. }, Purpose::NewJob { ports }) => {
                let srun = move |hosts: &[String]| Ok(route.announcing(hosts, owner, ports)?.into());
                self.steps.start(host, *part, &self.logins, srun).await?
            }
            (_, Purpose::NewJob { ports }) => {
                let command = route.command(owner, purpose).map_err(unusable)?;
                if let Some(streams) = self.logins.start(&self.name, command.into(), lifeline).await? {
                    return self.greet(streams, None).await;
                }
                self.logins.announce(&self.name, route.announcing(&[], owner, ports).map_err(unusable)?.into()).await?
            }
        };
        self.announced.get_or_init(|| addresses);
        self.resume(key).await
    }

    /// By the agent's port if that may be open, and else by a login, which alone can tell that the agent is gone.
    async fn resume(&self, key: PublicKey) -> Result<Carrier, ConnectError> {
        let mut attempts =
            Vec::from_iter(self.announced.get().into_iter().flatten().map(|at| self.directly(at, key).boxed()));
        if let (Route::Slurm { host, .. }, true) = (&self.route, attempts.is_empty()) {
            attempts.push(self.directly((host.as_str(), AGENT_PORT), key).boxed());
        }
        if !attempts.is_empty()
            && let Ok((carrier, _)) = select_ok(attempts).await
        {
            return Ok(carrier);
        }
        let command = self.route.command(self.owner.public(), Purpose::Resume { key });
        let command = command.map_err(|error| ConnectError::Unreachable(format!("{error:#}")))?;
        self.greet(self.logins.resume(command.into()).await?, Some(key)).await
    }

    async fn directly(&self, address: impl ToSocketAddrs, key: PublicKey) -> Result<Carrier, ConnectError> {
        self.greet(open(address, DIRECT_LIMIT).await?, Some(key)).await
    }

    /// Shakes hands with the agent that has this key, or with any.
    async fn greet(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        key: Option<PublicKey>,
    ) -> Result<Carrier, ConnectError> {
        let handshake =
            secmpi_session::connect(stream, self.owner.clone(), move |peer| key.is_none_or(|key| key == *peer));
        timeout(ANSWER_LIMIT, handshake).await.unwrap_or_else(|_| Err(no_answer()))
    }
}

async fn open(address: impl ToSocketAddrs, limit: Duration) -> std::io::Result<TcpStream> {
    let stream = timeout(limit, TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn dial(address: &str) -> Result<TcpStream, ConnectError> {
    open(address, CONNECT_LIMIT).await.map_err(|error| {
        let why = format!("cannot reach an agent at {address}: check that it runs and its port is open: {error}");
        if matches!(error.into(), ConnectError::Refused(_)) {
            ConnectError::Refused(why)
        } else {
            ConnectError::Unreachable(why)
        }
    })
}
