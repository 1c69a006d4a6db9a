//! Making one connection to an agent.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select_ok;
use secmpi_proto::gateway::{Connect, RelayByStep, RelayTarget};
use secmpi_proto::liveness::Loss;
use secmpi_proto::login::Announcement;
use secmpi_proto::plan::PortRange;
use secmpi_proto::request::Refusal;
use secmpi_session::{Carrier, classify, expect_key};
use secmpi_wire::{PublicKey, SigningKey};
use tokio::io::{AsyncRead, AsyncWrite, BufReader, Sink};
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::allocation;
use super::greeting::{ANSWER_LIMIT, Greeting, await_agent, no_answer};
use super::login::Logins;
use super::route::{Purpose, Route};
use super::step::Steps;
use super::supervisors::Supervisors;

pub(super) const CONNECT_LIMIT: Duration = Duration::from_secs(20);
/// For an agent's own port, where a login is the other way. A firewall may drop what goes there.
const DIRECT_LIMIT: Duration = Duration::from_secs(5);
/// During an outage, Slurm is asked this often whether a submitted job has ended.
const QUEUE_AGE: Duration = Duration::from_secs(10);

/// All that it takes to make a connection to one agent.
#[derive(Clone)]
pub(super) struct Connector {
    pub name: String,
    pub route: Route,
    pub owner: Arc<SigningKey>,
    pub logins: Logins,
    pub steps: Steps,
    /// Those of the nodes' VMs, if they have any.
    pub supervisors: Option<Arc<Mutex<Supervisors>>>,
    /// Where the agent listens, if it has said so.
    pub announced: Arc<OnceLock<Vec<SocketAddr>>>,
}

impl Connector {
    /// Reaches an agent for a new job, and starts it first unless it is a standing one.
    pub async fn start(&self, ports: Option<PortRange>, lifeline: Option<Arc<OwnedFd>>) -> Result<Carrier, Loss> {
        let owner = self.owner.public();
        let Announcement { key, addresses, .. } = match &self.route {
            Route::Standing { address } => return self.shake_hands(dial_standing(address).await?, None).await,
            Route::Slurm { host, part, .. } => {
                let route = self.route.clone();
                let srun = move |hosts: &[String]| Ok(route.announcing(hosts, owner, ports)?.into());
                self.steps.start(host, *part, &self.logins, srun).await?
            }
            Route::Submitted { addresses, is_vm: true, .. } => {
                self.announced.get_or_init(|| addresses.clone());
                // Nobody vouches for the key of a VM's agent. Its evidence will.
                return self.reach_submitted(None).await;
            }
            Route::Submitted { host, key, addresses, .. } => {
                Announcement { node: host.clone(), key: *key, addresses: addresses.clone() }
            }
            Route::Login { .. } | Route::Local { .. } => {
                let command = self.route.command(owner, Purpose::NewJob { ports }).map_err(unreachable)?;
                if let Some(streams) = self.logins.start(&self.name, command.into(), lifeline).await? {
                    return self.shake_hands(streams, None).await;
                }
                // This login cannot carry a session, so a second one starts an agent that says where it listens.
                let command = self.route.announcing(&[], owner, ports).map_err(unreachable)?;
                self.logins.announce(&self.name, command.into()).await?
            }
        };
        self.announced.get_or_init(|| addresses);
        self.resume(key).await
    }

    /// Reaches the agent that has `key`. Only a login, its VM's supervisor or its own signature can tell that it is gone.
    pub async fn resume(&self, key: PublicKey) -> Result<Carrier, Loss> {
        if let Route::Standing { address } = &self.route {
            return tokio::select! {
                loss = self.until_its_vm_has_stopped() => Err(loss),
                carrier = self.resume_standing(address, key) => match carrier {
                    Err(loss) if loss.may_hold_results() => Err(self.loss_of_its_vm().await.unwrap_or(loss)),
                    carrier => carrier,
                },
            };
        }
        if let Route::Submitted { .. } = &self.route {
            return self.reach_submitted(Some(key)).await;
        }
        if let Some(carrier) = self.try_announced_addresses(Some(key)).await {
            return Ok(carrier);
        }
        tracing::debug!(node = self.name, "logging in to return to the agent");
        let command = self.route.command(self.owner.public(), Purpose::Resume { key }).map_err(unreachable)?;
        let streams = self.logins.resume(command.into()).await?;
        self.shake_hands(streams, Some(key)).await
    }

    /// An agent that has ended is never [`Loss::Gone`] here, since it may have sealed its results first.
    async fn reach_submitted(&self, key: Option<PublicKey>) -> Result<Carrier, Loss> {
        let Route::Submitted { allocation, slurm_job, host, key: started, addresses, is_vm } = &self.route else {
            unreachable!("only the route of a submitted job leads here");
        };
        match allocation.state(QUEUE_AGE).await {
            Ok(state) if state.is_over => return Err(Loss::Exited(allocation::describe(&state))),
            Ok(_) => {}
            // The job runs on while Slurm's controller is down.
            Err(error) if error.is::<Refusal>() => tracing::debug!("cannot ask Slurm: {error:#}"),
            Err(error) => return Err(unreachable(error)),
        }
        if let Some(carrier) = self.try_announced_addresses(key).await {
            return Ok(carrier);
        }
        tracing::debug!(node = self.name, "returning to the agent by a step");
        let target = match addresses.first() {
            Some(&agent) if *is_vm => RelayTarget::Vm(agent),
            _ => RelayTarget::Process(*started),
        };
        let step = RelayByStep { slurm_job: slurm_job.clone(), host: host.clone(), target };
        let mut stream = BufReader::new(allocation.gateway.open(step).await.map_err(unreachable)?);
        match await_agent(&mut stream, None::<&mut Sink>, || {}).await {
            Ok(Greeting::Banner) => self.shake_hands(stream, key).await,
            Err(Loss::Gone(why)) => Err(Loss::Exited(why)),
            _ => {
                Err(Loss::Unreachable("the login node cannot reach this node's agent, either by TCP or by srun".into()))
            }
        }
    }

    async fn resume_standing(&self, address: &str, key: PublicKey) -> Result<Carrier, Loss> {
        let carrier = self.shake_hands(dial_standing(address).await?, None).await?;
        timeout(ANSWER_LIMIT, expect_key(carrier, key)).await.unwrap_or_else(|_| Err(no_answer()))
    }

    /// A VM that has stopped has lost its memory, and with that the job.
    async fn loss_of_its_vm(&self) -> Option<Loss> {
        let supervisors = self.supervisors.as_ref()?;
        let ask = async { supervisors.lock().await.stop_cause(&self.name).await };
        match timeout(CONNECT_LIMIT, ask).await.ok()? {
            Ok(cause) => Some(Loss::Gone(format!("its VM has stopped: {}", cause?))),
            Err(error) => {
                tracing::debug!(node = self.name, "cannot ask its supervisor: {error:#}");
                None
            }
        }
    }

    /// For an attempt that hangs, as one does when the VM stops behind an open port.
    async fn until_its_vm_has_stopped(&self) -> Loss {
        loop {
            sleep(DIRECT_LIMIT).await;
            if let Some(loss) = self.loss_of_its_vm().await {
                return loss;
            }
        }
    }

    async fn try_announced_addresses(&self, key: Option<PublicKey>) -> Option<Carrier> {
        let addresses = self.announced.get().filter(|addresses| !addresses.is_empty())?;
        let attempts = addresses.iter().map(|address| self.try_address(*address, key).boxed());
        match select_ok(attempts).await {
            Ok((carrier, _)) => Some(carrier),
            Err(loss) => {
                tracing::debug!(node = self.name, %loss, "cannot reach the agent's own port");
                None
            }
        }
    }

    async fn try_address(&self, address: SocketAddr, key: Option<PublicKey>) -> Result<Carrier, Loss> {
        if let Route::Submitted { allocation, .. } = &self.route {
            let opened = timeout(DIRECT_LIMIT, allocation.gateway.open(Connect(address))).await;
            let stream = opened.map_err(|_| Loss::Unreachable("no answer".into()))?.map_err(unreachable)?;
            return self.shake_hands(stream, key).await;
        }
        let stream = open(address, DIRECT_LIMIT).await.map_err(classify)?;
        self.shake_hands(stream, key).await
    }

    /// Shakes hands with the agent that has this key, or with any.
    async fn shake_hands(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        key: Option<PublicKey>,
    ) -> Result<Carrier, Loss> {
        let is_wanted = move |peer: &PublicKey| key.is_none_or(|key| key == *peer);
        let handshake = secmpi_session::connect(stream, self.owner.clone(), is_wanted);
        timeout(ANSWER_LIMIT, handshake).await.unwrap_or_else(|_| Err(no_answer()))
    }
}

fn unreachable(error: anyhow::Error) -> Loss {
    Loss::Unreachable(format!("{error:#}"))
}

async fn open(address: impl ToSocketAddrs, limit: Duration) -> std::io::Result<TcpStream> {
    let stream = timeout(limit, TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn dial_standing(address: &str) -> Result<TcpStream, Loss> {
    open(address, CONNECT_LIMIT).await.map_err(|error| {
        Loss::Unreachable(format!(
            "cannot reach an agent at {address}: check that it runs and its port is open: {error}"
        ))
    })
}
