//! The two ways in which an agent lives: standing, or for one job.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use secmpi_node::Event;
use secmpi_node_runtime::{AgentLog, Listener, Platform, spawn_logged};
use secmpi_proto::control::AGENT_PORT;
use secmpi_proto::login::FAILED;
use secmpi_proto::plan::PortRange;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;

use crate::login;
use crate::platform::Linux;
use crate::runtime::{ACCEPT_PAUSE, block_on};
use crate::settings::{ServeArgs, SessionArgs, Settings};

type Agent = secmpi_node_runtime::Agent<Linux>;

pub(crate) fn serve(args: ServeArgs) -> Result<()> {
    let settings = args.settings()?;
    let address = settings.listen.context("a standing agent has an address")?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    block_on(async {
        let agent = start_agent(settings)?;
        let mut terminations = signal(SignalKind::terminate())?;
        let socket = bind(address).with_context(|| format!("cannot listen on {address}"))?;
        let address = listen(&agent, socket)?;
        eprintln!("secmpi-agent: listening on {address}");
        terminations.recv().await;
        agent.until_unused().await;
        Ok(())
    })
}

pub(crate) fn session(args: SessionArgs) -> Result<()> {
    let parent = args.background.then(login::leave).transpose()?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // SAFETY: ignoring a signal installs no code. The job outlives its login.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
    let announces = args.announce;
    let patience = args.patience;
    let served = block_on(async {
        let socket = bind_for_peers(args.ports)?;
        let agent = start_agent(args.settings())?;
        let port = listen(&agent, socket)?.port();
        let logins = login::listen(agent.key().public())?;
        spawn_logged("logins", accept_from(agent.clone(), async move || Ok(logins.accept().await?.0)));
        if announces {
            let mut terminations = signal(SignalKind::terminate())?;
            login::announce(agent.key().public(), port, parent)?;
            tokio::select! {
                biased;
                visited = timeout(Duration::from_secs(patience), agent.until_visited()) => {
                    visited.ok().with_context(|| format!("the owner did not come within {patience} s"))?;
                }
                _ = terminations.recv() => bail!("the agent was told to end before its owner came"),
            }
        } else {
            let streams = login::take_streams(parent)?;
            Listener::new(agent.clone()).admit(streams).await.context("the owner did not authenticate")?;
        }
        agent.until_unused().await;
        Ok(())
    });
    if served.is_err() && announces {
        // The error itself goes to standard error, whether or not this line can be written.
        let _ = writeln!(io::stdout(), "\n{FAILED}");
    }
    served
}

fn start_agent(settings: Settings) -> Result<Rc<Agent>> {
    let log = AgentLog::default();
    tracing::subscriber::set_global_default(log.subscriber())?;
    let owners = settings.owners.clone();
    let agent = Agent::new(Linux::new(settings)?, owners, log)?;
    for number in [libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2] {
        let arrivals = signal(SignalKind::from_raw(number))?;
        spawn_logged("signals", obey_signal(agent.clone(), number, arrivals));
    }
    Ok(agent)
}

/// `SIGTERM` stops the job. Other signals go to its program.
async fn obey_signal(agent: Rc<Agent>, number: i32, mut arrivals: Signal) -> Result<()> {
    while arrivals.recv().await.is_some() {
        let Some(job) = agent.job() else { continue };
        tracing::info!(signal = number, "the agent has had a signal");
        if number == libc::SIGTERM {
            job.handle(Event::Stop);
        } else {
            agent.platform.signal(&job, number);
        }
    }
    Ok(())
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

/// Takes the connections of `socket` from now on. Returns its address.
fn listen(agent: &Rc<Agent>, socket: TcpListener) -> io::Result<SocketAddr> {
    let address = socket.local_addr()?;
    agent.platform.port.set(address.port());
    let accept = async move || {
        let (stream, _) = socket.accept().await?;
        // This fails only for a connection that is already broken, which its handshake will show.
        let _ = stream.set_nodelay(true);
        Ok(stream)
    };
    spawn_logged("listener", accept_from(agent.clone(), accept));
    Ok(address)
}

async fn accept_from<S>(agent: Rc<Agent>, accept: impl AsyncFn() -> io::Result<S>) -> Result<()>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let listener = Listener::new(agent);
    loop {
        match accept().await {
            Ok(stream) => listener.take(stream),
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                listener.drop_oldest_handshake();
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
