//! The two ways in which an agent lives, standing or for one job, and whom it lets in.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use secmpi_proto::control::AGENT_PORT;
use secmpi_proto::login::FAILED;
use secmpi_proto::plan::PortRange;
use secmpi_session::{ConnectError, Sessions};
use secmpi_wire::PublicKey;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::timeout;

use crate::agent::Agent;
use crate::job::peers;
use crate::runtime::{ACCEPT_PAUSE, block_on};
use crate::settings::{ServeArgs, SessionArgs};
use crate::{login, owner};

/// Beyond this many unfinished handshakes the oldest is dropped, so strangers cannot lock an owner out.
const MAX_HANDSHAKES: usize = 256;
/// Long enough for an emulated guest on a busy host.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(60);

/// Where its port is closed to the owner, an agent that has announced itself waits its turn for a login.
const OWNER_LIMIT: Duration = Duration::from_secs(600);

#[derive(Clone)]
struct Door {
    agent: Rc<Agent>,
    sessions: Sessions,
}

pub(crate) fn serve(args: ServeArgs) -> Result<()> {
    let settings = args.settings()?;
    let address = settings.listen.context("a standing agent has an address")?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    block_on(async {
        let door = Door { agent: Agent::new(settings)?, sessions: Sessions::default() };
        let address = door.open_to(bind(address).with_context(|| format!("cannot listen on {address}"))?)?;
        let terminated = obey_signals(door.agent.clone())?;
        eprintln!("secmpi-agent: listening on {address}");
        terminated.await;
        door.agent.until_unused().await;
        Ok(())
    })
}

pub(crate) fn session(args: SessionArgs) -> Result<()> {
    let parent = args.background.then(login::leave).transpose()?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // SAFETY: ignoring a signal installs no code. The job outlives its login.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
    let announces = args.announce;
    let served = block_on(async {
        let listener = bind_for_peers(args.ports)?;
        let door = Door { agent: Agent::new(args.settings())?, sessions: Sessions::default() };
        drop(obey_signals(door.agent.clone())?);
        let port = door.open_to(listener)?.port();
        let logins = login::listen(door.agent.key().public())?;
        spawn_local(door.clone().accept_from(async move || Ok((logins.accept().await?.0, None))));
        if announces {
            login::announce(door.agent.key().public(), port, parent)?;
            timeout(OWNER_LIMIT, door.agent.until_visited()).await.context("the owner did not come")?;
        } else {
            door.clone().admit(login::take_streams(parent)?, None).await.context("the owner did not authenticate")?;
        }
        door.agent.until_unused().await;
        Ok(())
    });
    served.inspect_err(|_| _ = announces.then(|| writeln!(io::stdout(), "\n{FAILED}")))
}

/// `SIGTERM` stops the job, and the returned future then resolves. `SIGUSR1` and `SIGUSR2` go to the program.
fn obey_signals(agent: Rc<Agent>) -> io::Result<impl Future<Output = ()>> {
    for number in [libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2] {
        let (agent, mut arrivals) = (agent.clone(), signal(SignalKind::from_raw(number))?);
        spawn_local(async move {
            while arrivals.recv().await.is_some() {
                match agent.job() {
                    Some(job) if number == libc::SIGTERM => job.stop(),
                    Some(job) => job.program.signal(number),
                    None => {}
                }
            }
        });
    }
    let mut terminations = signal(SignalKind::terminate())?;
    Ok(async move { _ = terminations.recv().await })
}

/// On the agent's port, else within `range`, else anywhere.
fn bind_for_peers(range: Option<PortRange>) -> Result<TcpListener> {
    let fallback = range.unwrap_or(PortRange { first: 0, last: 0 });
    let mut ports = [AGENT_PORT].into_iter().chain(fallback.first..=fallback.last);
    let listener = ports.find_map(|port| bind((Ipv6Addr::UNSPECIFIED, port).into()).ok());
    listener.with_context(|| format!("port {AGENT_PORT} and ports {fallback} are taken: widen --ports"))
}

/// `[::]` means every address of both families, also on a kernel without IPv6.
fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => return bind((Ipv4Addr::UNSPECIFIED, address.port()).into()),
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(libc::SOMAXCONN)?;
    TcpListener::from_std(socket.into())
}

impl Door {
    fn open_to(&self, listener: TcpListener) -> io::Result<SocketAddr> {
        let address = listener.local_addr()?;
        self.agent.port.set(address.port());
        spawn_local(self.clone().accept_from(async move || {
            let (stream, from) = listener.accept().await?;
            let _ = stream.set_nodelay(true);
            Ok((stream, Some(from.ip().to_canonical())))
        }));
        Ok(address)
    }

    async fn accept_from<S>(self, accept: impl AsyncFn() -> io::Result<(S, Option<IpAddr>)>)
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let mut handshakes: VecDeque<AbortHandle> = VecDeque::new();
        loop {
            let accepted = accept().await;
            handshakes.retain(|handshake| !handshake.is_finished());
            if accepted.is_err() || handshakes.len() >= MAX_HANDSHAKES {
                handshakes.pop_front().inspect(|oldest| oldest.abort());
            }
            match accepted {
                Ok((stream, from)) => {
                    let admission = timeout(HANDSHAKE_LIMIT, self.clone().admit(stream, from));
                    handshakes.push_back(spawn_local(admission).abort_handle());
                }
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    /// Admits the owners and the nodes of the present job. A session that begins is served in a task of its own.
    async fn admit(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        from: Option<IpAddr>,
    ) -> Result<(), ConnectError> {
        let (key, owners, job) = (self.agent.key(), self.agent.settings.owners.clone(), self.agent.job());
        let grant = job.as_ref().and_then(|job| job.member().ok().map(|member| member.grant.clone()));
        let is_known = move |peer: &PublicKey| {
            owners.contains(peer) || grant.as_ref().is_some_and(|grant| grant.roster.position(peer).is_some())
        };
        let carrier = secmpi_session::accept(stream, key.clone(), is_known).await?;
        let (peer, binding) = (carrier.peer, carrier.binding);
        if !self.agent.settings.owners.contains(&peer) {
            return peers::admit(job.expect("its roster admitted the peer"), carrier, from).await;
        }
        if let Some((_, pipe)) = self.sessions.admit(carrier).await? {
            self.agent.add_owner(pipe.clone());
            spawn_local(owner::serve(self.agent, pipe, peer, key.public(), binding));
        }
        Ok(())
    }
}
