//! `secmpi keep-login`: the process that holds a login to a cluster, for as long as any command uses it.

use std::io::{ErrorKind, Write};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use secmpi_proto::frame::{encode, receive, send};
use secmpi_proto::session::SessionKind;
use secmpi_session::{Connection, splice};
use secmpi_wire::SigningKey;
use tokio::io::AsyncRead;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

use super::bootstrap;
use super::gateway::{Gateway, KeeperName};
use super::login::Logins;
use super::remote_shell::through_login;
use crate::console::block_on;

/// After this many seconds without a word the login counts as broken, and the next command makes another.
const PATIENCE: u32 = 60;
const BUFFER: usize = 256 << 10;

/// It reads a [`Gateway`] from its input, and answers whether it has logged in. Its starter then closes that input.
pub(crate) fn run() -> Result<ExitCode> {
    // ssh can ask for a password only from the terminal's process group, so it stays there. It keeps ignored signals
    // ignored, and so outlasts Ctrl-C and the terminal itself.
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGTSTP] {
        // SAFETY: ignoring a signal installs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    block_on(async {
        let mut starter = tokio::io::stdin();
        let gateway: Gateway = receive(&mut starter).await?;
        let socket = gateway.socket()?;
        let logins = Logins::default();
        let ready = async {
            let connection = log_in(&gateway, &logins).await?;
            remove_socket(&socket.path)?;
            anyhow::Ok((connection, UnixListener::bind(&socket.path)?))
        };
        let ready = tokio::select! {
            ready = ready => ready,
            () = until_closed(&mut starter) => return Ok(ExitCode::FAILURE),
        };
        let mut output = std::io::stdout();
        output.write_all(&encode(&ready.as_ref().map(drop).map_err(|error| format!("{error:#}"))))?;
        output.flush()?;
        let (connection, listener) = ready?;

        rustix::process::setsid()?;
        // SAFETY: restoring a signal's default action installs no code.
        unsafe { libc::signal(libc::SIGTERM, libc::SIG_DFL) };
        let served = tokio::select! {
            served = serve(&listener, &connection, starter) => served,
            _ = connection.pipe.until_lost() => Ok(()),
        };
        // While this still listens, no other keeper can have taken the name.
        remove_socket(&socket.path)?;
        drop(listener);
        connection.pipe.close("the owner left");
        connection.pipe.released().await;
        logins.end().await;
        served.map(|()| ExitCode::SUCCESS)
    })
}

async fn log_in(gateway: &Gateway, logins: &Logins) -> Result<Connection> {
    let mut words = match &gateway.agent {
        Some(agent) => vec![agent.clone()],
        // The nodes must see it too, so it is always the copy in the user's home, and never one at this machine's path.
        None => bootstrap::words("")?,
    };
    words.push("gateway".into());
    let streams = logins.resume(through_login(&gateway.login, &words)?.into()).await?;

    // The login has authenticated both ends. The session is here for its streams and its heartbeat, so any key will do.
    let (near, far) = tokio::io::duplex(BUFFER);
    let login = tokio::spawn(splice(streams, far));
    let carrier = secmpi_session::connect(near, Arc::new(SigningKey::generate()?), |_| true).await?;
    let pipe = secmpi_session::dial_once(SessionKind::Streams, PATIENCE, carrier);
    pipe.until_up().await?;
    let ending = pipe.clone();
    tokio::spawn(async move {
        if let Err(error) = login.await {
            tracing::debug!(%error, "the login's task has failed");
        }
        ending.close("the login has ended");
    });
    Ok(Connection::client(pipe).0)
}

/// Returns when the starter has let go, and no connection is left.
async fn serve(listener: &UnixListener, connection: &Connection, mut starter: tokio::io::Stdin) -> Result<()> {
    let name: KeeperName = secmpi_wire::random();
    let mut users = JoinSet::new();
    users.spawn(async move { until_closed(&mut starter).await });
    while !users.is_empty() {
        tokio::select! {
            accepted = listener.accept() => {
                users.spawn(carry(accepted?.0, name, connection.clone()));
            }
            _ = users.join_next() => {}
        }
    }
    Ok(())
}

/// A failure shows at the command, whose connection ends.
async fn carry(mut command: UnixStream, name: KeeperName, connection: Connection) {
    if send(&mut command, &name).await.is_ok()
        && let Ok(stream) = connection.open_stream().await
    {
        splice(command, stream).await;
    }
}

async fn until_closed(input: &mut (impl AsyncRead + Unpin)) {
    // An input that cannot be read is as good as closed.
    let _ = tokio::io::copy(input, &mut tokio::io::sink()).await;
}

fn remove_socket(path: &std::path::Path) -> std::io::Result<()> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
