//! The logins that lead to agents, and to the helpers of hosts that run VMs.

use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use rustix::io::{FdFlags, fcntl_setfd};
use secmpi_proto::liveness::Loss;
use secmpi_proto::login::Announcement;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader, Join};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::{AbortHandle, JoinHandle};
use tokio::time::timeout;

use super::agent_sources::AgentSources;
use super::greeting::{Greeting, await_agent, await_agent_among};
use crate::console;

/// sshd begins to drop connections at 10 that have not yet logged in, and a gateway has other users too.
pub(super) const AT_ONCE: u16 = 8;
/// A host that is down holds up the others for no longer.
const TURN_LIMIT: Duration = Duration::from_secs(10);
/// How long a login may take to end once its connection is closed.
const EXIT_LIMIT: Duration = Duration::from_secs(3);
const MAX_LINE: u64 = 4096;

type Streams = Join<BufReader<ChildStdout>, ChildStdin>;

/// Every login that led to an agent, so that all can be ended whatever became of the job.
#[derive(Clone)]
pub(super) struct Logins {
    all: Arc<Mutex<Vec<Login>>>,
    turns: Arc<Semaphore>,
    /// Set while a job's nodes are admitted.
    pub agent_sources: Option<AgentSources>,
}

/// A login whose VM helper has answered.
pub(super) struct HelperLogin {
    pub input: ChildStdin,
    pub output: BufReader<ChildStdout>,
    child: Child,
    last_words: JoinHandle<String>,
}

struct Login {
    child: Child,
    messages: JoinHandle<()>,
}

pub(super) fn spawn(command: &mut Command) -> Result<(Child, ChildStdin, BufReader<ChildStdout>, ChildStderr), Loss> {
    let program = command.as_std().get_program().display().to_string();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| Loss::Unreachable(format!("cannot run {program}: {error}")))?;
    let (Some(input), Some(output), Some(errors)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        unreachable!("all three were asked for");
    };
    Ok((child, input, BufReader::new(output), errors))
}

impl Default for Logins {
    fn default() -> Self {
        Self::new(AT_ONCE)
    }
}

impl Logins {
    pub fn new(at_once: u16) -> Self {
        Self { all: Arc::default(), turns: Arc::new(Semaphore::new(at_once.into())), agent_sources: None }
    }

    /// Waits until few enough logins are under way. This one counts among them until the result is dropped.
    pub async fn turn(&self) -> impl Sized + Send + use<> {
        let (permit, (turn, is_over)) = (self.turns.clone().acquire_owned().await, oneshot::channel::<()>());
        tokio::spawn(async move { drop((timeout(TURN_LIMIT, is_over).await, permit)) });
        turn
    }

    /// Starts an agent on the node `name`. The agent inherits the `lifeline`.
    ///
    /// `None` means that a login script reads all of its input, so that the login cannot carry a session.
    pub async fn start(
        &self,
        name: &str,
        mut command: Command,
        lifeline: Option<Arc<OwnedFd>>,
    ) -> Result<Option<Streams>, Loss> {
        if let Some(lifeline) = lifeline {
            // SAFETY: this only makes a system call.
            unsafe { command.pre_exec(move || Ok(fcntl_setfd(lifeline.as_fd(), FdFlags::empty())?)) };
        }
        let mut turn = Some(self.turn().await);
        let (child, mut input, mut output, errors) = spawn(&mut command)?;
        let messages = self.add(name, child, errors);
        let others = self.agent_sources.as_ref().map(|sources| (sources, name));
        let greeting = await_agent_among(others, &mut output, Some(&mut input), || turn = None).await;
        if matches!(greeting.map_err(|why| no_agent(&command, why))?, Greeting::Banner) {
            return Ok(Some(tokio::io::join(output, input)));
        }
        // Its agent starts now, finds no owner and ends, and must give up its port before the next one comes.
        messages.abort();
        drop(input);
        let _ = timeout(TURN_LIMIT, tokio::io::copy(&mut output, &mut tokio::io::sink())).await;
        Ok(None)
    }

    /// Starts an agent by a login without input.
    pub async fn announce(&self, name: &str, mut command: Command) -> Result<Announcement, Loss> {
        let _turn = self.turn().await;
        let (child, input, mut output, errors) = spawn(&mut command)?;
        drop(input);
        self.add(name, child, errors);
        match await_agent(&mut output, None::<&mut ChildStdin>, || {}).await.map_err(|why| no_agent(&command, why))? {
            Greeting::Announced(announcement) => Ok(announcement),
            _ => Err(Loss::Unreachable("the agent is of another version of secmpi".into())),
        }
    }

    /// Returns to an agent. This is tried again and again during an outage, so what the login says is only returned.
    pub async fn resume(&self, mut command: Command) -> Result<Streams, Loss> {
        let mut turn = Some(self.turn().await);
        let (child, mut input, mut output, mut errors) = spawn(command.kill_on_drop(true))?;
        match await_agent(&mut output, Some(&mut input), || turn = None).await {
            Err(Loss::Unreachable(why)) => {
                let mut said = String::new();
                let _ = timeout(EXIT_LIMIT, errors.take(MAX_LINE).read_to_string(&mut said)).await;
                Err(Loss::Unreachable(format!("the login failed: {}", said.lines().last().unwrap_or(&why))))
            }
            Err(miss) => Err(miss),
            Ok(Greeting::Banner) => {
                let messages =
                    tokio::spawn(async move { _ = tokio::io::copy(&mut errors, &mut tokio::io::sink()).await });
                self.keep(Login { child, messages });
                Ok(tokio::io::join(output, input))
            }
            Ok(_) => {
                Err(Loss::Unreachable("a login script reads all of its input, and the agent's port is closed".into()))
            }
        }
    }

    /// Starts `secmpi-qemu serve` on a host. The login is the caller's to end, since it may have to outlast the guests.
    pub async fn start_helper(&self, mut command: Command) -> Result<HelperLogin, Loss> {
        let mut turn = Some(self.turn().await);
        let (child, input, output, errors) = spawn(&mut command)?;
        let mut login = HelperLogin { input, output, child, last_words: tokio::spawn(last_words(errors)) };
        let greeting = await_agent(&mut login.output, Some(&mut login.input), || turn = None).await;
        if matches!(&greeting, Ok(Greeting::VmHelper(line)) if line == secmpi_qemu::GREETING) {
            return Ok(login);
        }
        let said = login.end().await;
        let cause = match greeting {
            Ok(Greeting::Drained) => "a login script reads all of its input".to_owned(),
            Ok(_) => "it is of another version of secmpi".to_owned(),
            // Only here does the login know more than we do.
            Err(error) => said.unwrap_or_else(|| error.to_string()),
        };
        Err(Loss::Unreachable(cause))
    }

    /// Shows what the login says under this name.
    pub fn add(&self, name: &str, child: Child, errors: ChildStderr) -> AbortHandle {
        let messages = tokio::spawn(show_messages(name.to_owned(), errors));
        let showing = messages.abort_handle();
        self.keep(Login { child, messages });
        showing
    }

    fn keep(&self, login: Login) {
        self.all.lock().expect("nothing panics while it holds the logins").push(login);
    }

    /// Waits until the logins have ended, and kills those that are stuck.
    pub async fn end(&self) {
        let logins = std::mem::take(&mut *self.all.lock().expect("nothing panics while it holds the logins"));
        join_all(logins.into_iter().map(|mut login| async move {
            if timeout(EXIT_LIMIT, login.child.wait()).await.is_err() {
                let _ = login.child.kill().await;
            }
            let _ = timeout(EXIT_LIMIT / 10, login.messages).await;
        }))
        .await;
    }
}

impl HelperLogin {
    /// Ends a login that has failed. Returns the last that it said on standard error, if anything.
    pub async fn end(mut self) -> Option<String> {
        drop(self.input);
        drop(self.output);
        let said = timeout(EXIT_LIMIT, self.last_words).await;
        if let Err(error) = self.child.kill().await {
            tracing::debug!(%error, "cannot kill a login");
        }
        said.ok()?.ok().filter(|said| !said.is_empty())
    }
}

/// Reads a login's standard error to its end, and returns the last of it.
async fn last_words(mut errors: ChildStderr) -> String {
    const KEPT: usize = 1000;
    let mut said = Vec::new();
    while errors.read_buf(&mut said).await.is_ok_and(|length| length > 0) {
        said.drain(..said.len().saturating_sub(KEPT));
    }
    String::from_utf8_lossy(&said).trim().to_owned()
}

fn no_agent(command: &Command, why: Loss) -> Loss {
    let program = command.as_std().get_program().display();
    Loss::Unreachable(format!("{program} did not start the agent: check that the login works: {why}"))
}

async fn show_messages(name: String, errors: impl AsyncRead + Unpin) {
    let (mut errors, mut line) = (BufReader::new(errors), Vec::new());
    while (&mut errors).take(MAX_LINE).read_until(b'\n', &mut line).await.is_ok_and(|length| length > 0) {
        console::note(format_args!("{name}: {}", String::from_utf8_lossy(&line).trim_end()));
        line.clear();
    }
}
