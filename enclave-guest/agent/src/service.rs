//! The two ways in which an agent lives: standing on a TCP port, or for one job on its standard streams.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use secmpi_proto::control::{AGENT_PORT, BANNER, PortRange};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, spawn_local};

use crate::agent::Agent;
use crate::settings::{ServeArgs, SessionArgs};
use crate::{block_on, process};

/// Beyond this many unfinished handshakes the oldest is dropped, so strangers cannot lock an owner out.
const MAX_HANDSHAKES: usize = 256;
/// The pause after a failed `accept`, which is nearly always for want of descriptors.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) fn serve(args: ServeArgs) -> Result<()> {
    let settings = args.settings()?;
    let address = settings.listen.context("a standing agent has an address")?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    block_on(async {
        let agent = Agent::new(settings)?;
        let listener = bind(address).with_context(|| format!("cannot listen on {address}"))?;
        let address = listener.local_addr()?;
        agent.port.set(Some(address.port()));
        eprintln!("secmpi-agent: listening on {address}");
        accept_connections(agent, listener).await
    })
}

pub(crate) fn session(args: SessionArgs) -> Result<()> {
    let login = args.background.then(leave_login).transpose()?;
    let settings = args.settings();
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // SAFETY: ignoring a signal installs no code. The end of the connection, not a hang-up, says that the owner left.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
    block_on(async {
        let agent = Agent::new(settings)?;
        let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        output.write_all(BANNER)?;
        let stream = process::standard_streams()?;
        drop(output);
        let null = File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;

        let (secured, key) = agent.shake_hands(stream).await.context("the owner did not authenticate")?;
        agent.clone().serve(secured, key).await;
        // Only a detached job is still here.
        rustix::stdio::dup2_stderr(&null)?;
        drop(login);
        agent.until_unused().await;
        Ok(())
    })
}

/// Goes on in a child. The parent, which the login waits for, exits when the returned pipe closes.
fn leave_login() -> Result<PipeWriter> {
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: there are no threads yet.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()).context("cannot fork"),
        0 => Ok(rustix::process::setsid().map(|_| writer)?),
        _ => {
            drop(writer);
            let _ = reader.read(&mut [0]);
            std::process::exit(0)
        }
    }
}

/// Listens for the other nodes of a session's job: on the agent's port, else within `range`, else anywhere.
pub(crate) fn listen_for_peers(agent: &Rc<Agent>, range: Option<PortRange>) -> Result<()> {
    let fallback = range.unwrap_or(PortRange { first: 0, last: 0 });
    let mut ports = [AGENT_PORT].into_iter().chain(fallback.first..=fallback.last);
    let listener = ports.find_map(|port| bind((Ipv6Addr::UNSPECIFIED, port).into()).ok());
    let listener =
        listener.with_context(|| format!("port {AGENT_PORT} and ports {fallback} are taken: widen --ports"))?;
    agent.port.set(Some(listener.local_addr()?.port()));
    spawn_local(accept_connections(agent.clone(), listener));
    Ok(())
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

async fn accept_connections(agent: Rc<Agent>, listener: TcpListener) -> Result<()> {
    let mut handshakes: VecDeque<AbortHandle> = VecDeque::new();
    loop {
        let accepted = listener.accept().await;
        handshakes.retain(|handshake| !handshake.is_finished());
        if accepted.is_err() || handshakes.len() >= MAX_HANDSHAKES {
            handshakes.pop_front().inspect(|oldest| oldest.abort());
        }
        let Ok((stream, _)) = accepted else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        handshakes.push_back(spawn_local(agent.clone().admit(stream)).abort_handle());
    }
}
