//! The owner's connections to agents, and the logins that carry them.

use std::cell::RefCell;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::join_all;
use secmpi_attest::{Record, Session, Start, Step, Verifier};
use secmpi_channel::{Connection, Secured};
use secmpi_proto::control::{BANNER, Bytes, Request};
use secmpi_wire::{JobId, PublicKey, SigningKey};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use super::{Purpose, Route};
use crate::console;

const CONNECT_LIMIT: Duration = Duration::from_secs(20);
/// Time for a password to be typed, or for an emulated guest on a busy host.
const ANSWER_LIMIT: Duration = Duration::from_secs(120);
/// How long a login may take to end once its connection is closed.
const EXIT_LIMIT: Duration = Duration::from_secs(3);
/// The most that login scripts may print before the agent starts.
const MAX_GREETING: usize = 1 << 20;

/// A connection to one agent, as its owner.
#[derive(Clone)]
pub(crate) struct Link {
    pub connection: Connection,
    /// The key that the agent proved. Only attestation says whose it is.
    pub key: PublicKey,
    owner: PublicKey,
    binding: [u8; 32],
}

/// Every connection and login that was opened, so that all can be ended whatever became of the job.
pub(crate) struct Links {
    pub owner: Arc<SigningKey>,
    connections: RefCell<Vec<Connection>>,
    logins: RefCell<Vec<Login>>,
}

struct Login {
    child: Child,
    messages: JoinHandle<()>,
}

impl Links {
    pub fn new(owner: SigningKey) -> Self {
        Self { owner: Arc::new(owner), connections: RefCell::default(), logins: RefCell::default() }
    }

    /// Reaches the agent of the node `name`, and starts it first if the route says so.
    pub async fn open(&self, name: &str, route: &Route, purpose: Purpose<'_>) -> Result<Link> {
        let pinned = if let Purpose::Resume { key, .. } = purpose { Some(key) } else { None };
        let (key, admit) = (self.owner.clone(), move |peer: &PublicKey| pinned.is_none_or(|key| key == *peer));
        let handshake = async {
            match (route, route.command(self.owner.public(), purpose)?) {
                (_, Some(command)) => {
                    Ok(secmpi_channel::connect(self.log_in(name, command.into()).await?, key, admit).await?)
                }
                (Route::Standing { address }, None) => {
                    Ok(secmpi_channel::connect(dial(address).await?, key, admit).await?)
                }
                _ => bail!("there is no way to the agent"),
            }
        };
        let secured = timeout(ANSWER_LIMIT, handshake).await.map_err(|_| no_answer())?;
        let Secured { connection, peer, binding, .. } = secured?;
        self.connections.borrow_mut().push(connection.clone());
        Ok(Link { connection, key: peer, owner: self.owner.public(), binding })
    }

    async fn log_in(
        &self,
        name: &str,
        mut command: Command,
    ) -> Result<impl AsyncRead + tokio::io::AsyncWrite + Unpin + Send + use<>> {
        let program = command.as_std().get_program().display().to_string();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
        let (Some(input), Some(output), Some(errors)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            bail!("{program} has no standard streams");
        };
        let messages = tokio::spawn(show_messages(name.to_owned(), errors));
        self.logins.borrow_mut().push(Login { child, messages });
        let mut output = BufReader::with_capacity(64 << 10, output);
        skip_to_banner(&mut output).await.with_context(|| {
            format!("{program} did not start the agent: check that the login works, and that secmpi is installed there (see --agent)")
        })?;
        Ok(tokio::io::join(output, input))
    }

    /// Erases whatever job was claimed, and waits until the logins have ended.
    pub async fn end(&self) {
        let connections = self.connections.borrow().clone();
        join_all(connections.iter().map(|connection| timeout(CONNECT_LIMIT, connection.call::<()>(&Request::Erase))))
            .await;
        self.disconnect();
        join_all(self.logins.take().into_iter().map(|mut login| async move {
            if timeout(EXIT_LIMIT, login.child.wait()).await.is_err() {
                let _ = login.child.kill().await;
            }
            let _ = timeout(EXIT_LIMIT / 10, login.messages).await;
        }))
        .await;
    }

    /// Leaves the agents as they are. A login that is still needed goes on by itself.
    pub fn leave(&self) {
        self.disconnect();
        self.logins.take();
    }

    fn disconnect(&self) {
        self.connections.take().iter().for_each(|connection| connection.close("the owner left"));
    }
}

fn no_answer() -> anyhow::Error {
    anyhow!("the agent did not answer within {} s", ANSWER_LIMIT.as_secs())
}

async fn dial(address: &str) -> Result<TcpStream> {
    let stream = timeout(CONNECT_LIMIT, TcpStream::connect(address)).await.unwrap_or_else(|late| Err(late.into()));
    let stream = stream
        .with_context(|| format!("cannot reach an agent at {address}: check that it runs and its port is open"))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn show_messages(name: String, errors: impl AsyncRead + Unpin) {
    let (mut errors, mut line) = (BufReader::new(errors), Vec::new());
    while (&mut errors).take(4096).read_until(b'\n', &mut line).await.is_ok_and(|length| length > 0) {
        console::note(format_args!("{name}: {}", String::from_utf8_lossy(&line).trim_end()));
        line.clear();
    }
}

async fn skip_to_banner(output: &mut (impl AsyncRead + Unpin)) -> Result<()> {
    let mut seen = Vec::new();
    while !seen.ends_with(BANNER) {
        anyhow::ensure!(seen.len() < MAX_GREETING, "it prints without end");
        seen.push(output.read_u8().await.map_err(|_| anyhow!("it ended"))?);
    }
    Ok(())
}

impl Link {
    /// What this connection's evidence must be bound to.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn what_a_login_script_prints_is_skipped() {
        let bytes = [b"Welcome!\nno newline", BANNER, b"TLS"].concat();
        let mut rest = bytes.as_slice();
        skip_to_banner(&mut rest).await.unwrap();
        assert_eq!(rest, b"TLS");
        assert!(skip_to_banner(&mut &b"command not found\n"[..]).await.is_err());
    }
}
