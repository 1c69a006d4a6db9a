//! The logins whose standard streams lead to agents.

use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use rustix::io::{FdFlags, fcntl_setfd};
use secmpi_proto::control::{BANNER, NO_AGENT};
use secmpi_session::Miss;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader, Join};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::console;

/// How long a login may take to end once its connection is closed.
const EXIT_LIMIT: Duration = Duration::from_secs(3);
/// The most that login scripts may print before the agent starts.
const MAX_GREETING: usize = 1 << 20;
const MAX_LINE: u64 = 4096;

type Streams = Join<BufReader<ChildStdout>, ChildStdin>;

/// Every login that led to an agent, so that all can be ended whatever became of the job.
#[derive(Clone, Default)]
pub(super) struct Logins(Arc<Mutex<Vec<Login>>>);

struct Login {
    child: Child,
    messages: JoinHandle<()>,
}

fn spawn(command: &mut Command) -> Result<(Child, Streams, ChildStderr), Miss> {
    let program = command.as_std().get_program().display().to_string();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| Miss::Unreachable(format!("cannot run {program}: {error}")))?;
    let (Some(input), Some(output), Some(errors)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        unreachable!("all three were asked for");
    };
    Ok((child, tokio::io::join(BufReader::new(output), input), errors))
}

impl Logins {
    /// Starts an agent on the node `name`. The agent inherits the `lifeline`.
    pub async fn start(
        &self,
        name: &str,
        mut command: Command,
        lifeline: Option<Arc<OwnedFd>>,
    ) -> Result<Streams, Miss> {
        if let Some(lifeline) = lifeline {
            // SAFETY: this only makes a system call.
            unsafe { command.pre_exec(move || Ok(fcntl_setfd(lifeline.as_fd(), FdFlags::empty())?)) };
        }
        let (child, mut streams, errors) = spawn(&mut command)?;
        self.add(Login { child, messages: tokio::spawn(show_messages(name.to_owned(), errors)) });
        skip_to_banner(&mut streams).await.map_err(|why| {
            Miss::Unreachable(format!(
                "{} did not start the agent: check that the login works, and that secmpi is installed there (see --agent): {why}",
                command.as_std().get_program().display()
            ))
        })?;
        Ok(streams)
    }

    /// Returns to an agent. This is tried again and again during an outage, so what the login says is only returned.
    pub async fn resume(&self, mut command: Command) -> Result<Streams, Miss> {
        let (child, mut streams, mut errors) = spawn(command.kill_on_drop(true))?;
        match skip_to_banner(&mut streams).await {
            Err(Miss::Unreachable(why)) => {
                let mut said = String::new();
                let _ = timeout(EXIT_LIMIT, errors.take(MAX_LINE).read_to_string(&mut said)).await;
                Err(Miss::Unreachable(format!("the login failed: {}", said.lines().last().unwrap_or(&why))))
            }
            Err(miss) => Err(miss),
            Ok(()) => {
                let messages =
                    tokio::spawn(async move { _ = tokio::io::copy(&mut errors, &mut tokio::io::sink()).await });
                self.add(Login { child, messages });
                Ok(streams)
            }
        }
    }

    fn add(&self, login: Login) {
        self.0.lock().expect("nothing panics while it holds the logins").push(login);
    }

    /// Waits until the logins have ended, and kills those that are stuck.
    pub async fn end(&self) {
        let logins = std::mem::take(&mut *self.0.lock().expect("nothing panics while it holds the logins"));
        join_all(logins.into_iter().map(|mut login| async move {
            if timeout(EXIT_LIMIT, login.child.wait()).await.is_err() {
                let _ = login.child.kill().await;
            }
            let _ = timeout(EXIT_LIMIT / 10, login.messages).await;
        }))
        .await;
    }
}

async fn show_messages(name: String, errors: impl AsyncRead + Unpin) {
    let (mut errors, mut line) = (BufReader::new(errors), Vec::new());
    while (&mut errors).take(MAX_LINE).read_until(b'\n', &mut line).await.is_ok_and(|length| length > 0) {
        console::note(format_args!("{name}: {}", String::from_utf8_lossy(&line).trim_end()));
        line.clear();
    }
}

async fn skip_to_banner(output: &mut (impl AsyncRead + Unpin)) -> Result<(), Miss> {
    let mut seen = Vec::new();
    while !seen.ends_with(BANNER) {
        if seen.ends_with(NO_AGENT) {
            return Err(Miss::Gone("its agent has ended".into()));
        } else if seen.len() == MAX_GREETING {
            return Err(Miss::Unreachable("it prints without end".into()));
        }
        seen.push(output.read_u8().await.map_err(|_| Miss::Unreachable("it ended".into()))?);
    }
    Ok(())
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
        assert!(matches!(skip_to_banner(&mut &b"command not found\n"[..]).await, Err(Miss::Unreachable(_))));
        assert!(matches!(skip_to_banner(&mut &[b"Welcome!", NO_AGENT].concat()[..]).await, Err(Miss::Gone(_))));
    }
}
