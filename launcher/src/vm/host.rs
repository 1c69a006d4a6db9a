//! One host of a cluster, and the `secmpi-qemu serve` through which it is asked. What it answers is not trusted.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use secmpi_qemu::{Call, GREETING};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::fs::File;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::hosts;

/// For a login, an answer, or a megabyte of the image. It is above the time that a host gives its own supervisor.
const PATIENCE: Duration = Duration::from_secs(300);
/// The most that login scripts may print, and that an answer may hold.
const MAX_TEXT: u64 = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Place {
    /// This machine has none.
    pub(super) name: Option<String>,
    pub(super) login: Login,
    /// The path of `secmpi-qemu` there.
    pub(super) helper: String,
    /// Where the guests' state is there.
    pub(super) directory: PathBuf,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Login {
    None,
    /// A command such as `ssh HOST`, which hands its last argument to a shell.
    Shell(Vec<String>),
    Slurm {
        job: String,
    },
}

pub(super) struct Host {
    pub(super) place: Place,
    /// The login may ask the user for a password.
    pub(super) may_prompt: bool,
    link: Option<Link>,
}

struct Link {
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    child: Child,
    last_words: JoinHandle<String>,
}

impl Host {
    pub(super) fn at(place: Place) -> Self {
        Self { place, may_prompt: true, link: None }
    }

    pub(super) async fn ask<T: DeserializeOwned>(&mut self, call: Call) -> Result<T> {
        self.ask_with(call, Vec::new()).await
    }

    /// Logs in if need be, and sends `files` after the call. An error names the host.
    pub(super) async fn ask_with<T: DeserializeOwned>(&mut self, call: Call, files: Vec<File>) -> Result<T> {
        let answer = self.exchange(&call, files).await.and_then(|line| {
            let answer: Result<T, String> = serde_json::from_slice(&line).context("its answer is malformed")?;
            answer.map_err(|cause| anyhow!(cause))
        });
        answer.map_err(|error| self.blame(error))
    }

    pub(super) fn blame(&self, error: anyhow::Error) -> anyhow::Error {
        match &self.place.name {
            Some(name) => error.context(format!("host {name}")),
            None => error,
        }
    }

    async fn exchange(&mut self, call: &Call, files: Vec<File>) -> Result<Vec<u8>> {
        let request = serde_json::to_string(&(&self.place.directory, call))? + "\n";
        let is_new = self.link.is_none();
        let mut link = self.link.take().map_or_else(|| Link::open(self.command()?), Ok)?;
        if is_new && let Err(cause) = link.greeting().await {
            let (helper, why) = (&self.place.helper, link.end(cause).await);
            bail!(
                "cannot run {helper}: check that the login works, and that this secmpi is there (see --helper): {why}"
            );
        }
        match link.exchange(&request, files).await {
            Ok(answer) => {
                self.link = Some(link);
                Ok(answer)
            }
            Err(cause) => bail!("the connection failed: {}", link.end(cause).await),
        }
    }

    fn command(&self) -> Result<Command> {
        let words = [self.place.helper.as_str(), "serve"];
        let mut command;
        match &self.place.login {
            Login::None => {
                command = Command::new(words[0]);
                command.arg(words[1]);
            }
            Login::Shell(login) => {
                let (program, arguments) = login.split_first().context("its login has no command")?;
                command = Command::new(program);
                command.args(arguments).arg(shlex::try_join(words)?);
            }
            Login::Slurm { job } => {
                let host = self.place.name.clone().context("it has no name")?;
                command = hosts::srun(&hosts::Host { host, ..Default::default() }).into();
                command.arg(format!("--jobid={job}")).arg("--job-name=secmpi-vm").args(words);
            }
        }
        // An `srun` stays as long as its guests, so what happens on this terminal later must not reach it.
        if !self.may_prompt || matches!(self.place.login, Login::Slurm { .. }) {
            // SAFETY: this only makes a system call.
            unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        }
        command.kill_on_drop(!self.may_prompt);
        Ok(command)
    }
}

impl Link {
    fn open(mut command: Command) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child =
            command.spawn().with_context(|| format!("cannot run {}", command.as_std().get_program().display()))?;
        let (input, output, errors) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let ((input, output), errors) = input.zip(output).zip(errors).expect("all three are piped");
        Ok(Self { input, output: BufReader::new(output), child, last_words: tokio::spawn(last_words(errors)) })
    }

    async fn greeting(&mut self) -> Result<()> {
        let mut printed = Vec::new();
        while !printed.ends_with(GREETING.as_bytes()) {
            ensure!((printed.len() as u64) < MAX_TEXT, "it prints without end");
            printed.extend(self.line().await?);
        }
        Ok(())
    }

    async fn exchange(&mut self, request: &str, files: Vec<File>) -> Result<Vec<u8>> {
        self.send(request.as_bytes()).await?;
        for file in files {
            let mut file = BufReader::with_capacity(1 << 20, file);
            while let part @ [_, ..] = file.fill_buf().await? {
                let length = part.len();
                self.send(part).await?;
                file.consume(length);
            }
        }
        self.line().await
    }

    async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        match timeout(PATIENCE, self.input.write_all(bytes)).await.ok().context("it takes nothing")? {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => bail!("it ended"),
            written => Ok(written?),
        }
    }

    async fn line(&mut self) -> Result<Vec<u8>> {
        let (mut line, mut output) = (Vec::new(), (&mut self.output).take(MAX_TEXT));
        timeout(PATIENCE, output.read_until(b'\n', &mut line)).await.ok().context("it does not answer")??;
        ensure!(line.ends_with(b"\n"), if output.limit() == 0 { "it prints without end" } else { "it ended" });
        Ok(line)
    }

    /// Returns what the login said of the failure, or else `cause`.
    async fn end(mut self, cause: anyhow::Error) -> String {
        drop((self.input, self.output));
        let said = timeout(Duration::from_secs(3), self.last_words).await.ok().and_then(Result::ok);
        let _ = self.child.kill().await;
        said.filter(|said| !said.is_empty()).unwrap_or_else(|| cause.to_string())
    }
}

async fn last_words(mut errors: ChildStderr) -> String {
    const KEPT: usize = 1000;
    let mut said = Vec::new();
    while errors.read_buf(&mut said).await.is_ok_and(|length| length > 0) {
        said.drain(..said.len().saturating_sub(KEPT));
    }
    String::from_utf8_lossy(&said).trim().to_owned()
}
