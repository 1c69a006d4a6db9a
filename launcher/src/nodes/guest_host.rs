//! A host of QEMU guests, and the `secmpi-qemu serve` through which it is asked. What it answers is not trusted.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use secmpi_qemu::Call;
use secmpi_session::Stream;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::fs::File;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;

use super::bootstrap;
use super::login::{HelperLogin, Logins};
use super::remote_shell::{RemoteShell, command_of, through_login};
use crate::{hosts, install};

/// For an answer, or a megabyte of the image. It is above the time that a host gives its own supervisor.
const PATIENCE: Duration = Duration::from_secs(300);
const MAX_ANSWER: u64 = 1 << 20;
const FILE_PIECE: usize = 1 << 20;

/// All that it takes to reach a host's guests again.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct HostRecord {
    /// This machine has none.
    pub name: Option<String>,
    pub login: HostAccess,
    /// The path of `secmpi-qemu` there.
    pub helper: String,
    /// The helper is sent unless the host has this very build.
    #[serde(default)]
    pub may_send: bool,
    /// Where the guests' state is there.
    pub directory: PathBuf,
}

impl HostRecord {
    pub fn for_this_machine(directory: PathBuf) -> Result<Self> {
        Ok(Self { name: None, login: HostAccess::None, helper: installed_helper()?, may_send: false, directory })
    }

    /// Records without a directory yet. The hosts of a `slurm_job` are reached by `srun`, unless `rsh` names a login.
    pub fn for_hosts(
        hosts: &[hosts::Host],
        slurm_job: Option<String>,
        rsh: Option<&str>,
        helper: Option<&str>,
    ) -> Result<Vec<Self>> {
        let may_send = helper.is_none();
        let helper = helper.map_or_else(installed_helper, |path| Ok(path.to_owned()))?;
        let shell = RemoteShell::from_option(rsh)?;
        let record = |host: &hosts::Host| {
            let login = match (&slurm_job, rsh) {
                (Some(job), None) => HostAccess::Slurm { job: job.clone() },
                _ => HostAccess::Shell(shell.login_to(host)),
            };
            Self { name: Some(host.host.clone()), login, helper: helper.clone(), may_send, directory: PathBuf::new() }
        };
        Ok(hosts.iter().map(record).collect())
    }
}

fn installed_helper() -> Result<String> {
    let path = install::find(bootstrap::VM_HELPER)?;
    path.into_os_string().into_string().ok().context("secmpi's own path must be UTF-8")
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum HostAccess {
    /// The host is this machine.
    None,
    /// A command such as `ssh HOST`, which hands its last argument to a shell.
    Shell(Vec<String>),
    Slurm {
        job: String,
    },
}

pub(crate) struct GuestHost {
    pub record: HostRecord,
    /// The login may ask the user for a password.
    pub(super) may_prompt: bool,
    logins: Logins,
    /// The login stays open between calls.
    login: Option<HelperLogin>,
    /// On a node of a submitted job, this leads to the helper, and there is no login.
    stream: Option<BufReader<Stream>>,
}

impl GuestHost {
    /// The hosts of one cluster. Only a few of their logins are under way at once.
    pub fn all(records: impl IntoIterator<Item = HostRecord>) -> Vec<Self> {
        let logins = Logins::default();
        let host = |record| Self { record, may_prompt: true, logins: logins.clone(), login: None, stream: None };
        records.into_iter().map(host).collect()
    }

    /// The host `name`, whose helper runs already and has greeted on `stream`. Its record has no directory yet.
    pub fn over(name: &str, stream: Stream) -> Self {
        let record = HostRecord {
            name: Some(name.into()),
            login: HostAccess::None,
            helper: String::new(),
            may_send: false,
            directory: PathBuf::new(),
        };
        Self { record, may_prompt: false, logins: Logins::default(), login: None, stream: Some(BufReader::new(stream)) }
    }

    pub async fn ask<T: DeserializeOwned>(&mut self, call: Call) -> Result<T> {
        self.ask_with(call, Vec::new()).await
    }

    /// Logs in if need be, and sends `files` after the call. An error names the host.
    pub async fn ask_with<T: DeserializeOwned>(&mut self, call: Call, files: Vec<File>) -> Result<T> {
        let line = self.exchange(&call, files).await;
        line.and_then(|line| parse_answer(&line)).map_err(|error| self.blame(error))
    }

    /// Adds the host's name to an error, unless the host is this machine.
    pub fn blame(&self, error: anyhow::Error) -> anyhow::Error {
        match &self.record.name {
            Some(name) => error.context(format!("host {name}")),
            None => error,
        }
    }

    async fn exchange(&mut self, call: &Call, files: Vec<File>) -> Result<Vec<u8>> {
        let request = serde_json::to_string(&(&self.record.directory, call))? + "\n";
        if let Some(stream) = &mut self.stream {
            return send_and_receive(stream, &request, files).await.context("the connection failed");
        }
        let mut login = match self.login.take() {
            Some(login) => login,
            None => self.log_in().await?,
        };
        match send_and_receive(&mut tokio::io::join(&mut login.output, &mut login.input), &request, files).await {
            Ok(answer) => {
                self.login = Some(login);
                Ok(answer)
            }
            Err(cause) => {
                let said = login.end().await;
                bail!("the connection failed: {}", said.unwrap_or_else(|| cause.to_string()))
            }
        }
    }

    async fn log_in(&self) -> Result<HelperLogin> {
        let helper = &self.record.helper;
        self.logins.start_helper(self.command()?).await.map_err(|why| {
            anyhow!(
                "cannot run {helper}: check that the login works, and that this secmpi is there (see --helper): {why}"
            )
        })
    }

    fn command(&self) -> Result<Command> {
        let helper = match self.record.may_send {
            true => bootstrap::vm_helper_words(&self.record.helper)?,
            false => vec![self.record.helper.clone(), "serve".to_owned()],
        };
        let mut command = Command::from(match &self.record.login {
            HostAccess::None => command_of(&helper)?,
            HostAccess::Shell(login) => through_login(login, &helper)?,
            HostAccess::Slurm { job } => {
                let host = self.record.name.clone().context("it has no name")?;
                let mut srun = hosts::srun(&hosts::Host { host, ..Default::default() });
                srun.arg(format!("--jobid={job}")).arg("--job-name=secmpi-vm").args(helper);
                srun
            }
        });
        // An `srun` stays as long as its guests, so what happens on this terminal later must not reach it.
        let outlasts_command = matches!(self.record.login, HostAccess::Slurm { .. });
        if outlasts_command || !self.may_prompt {
            // SAFETY: between fork and exec, the closure only makes a system call.
            unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        }
        command.kill_on_drop(!self.may_prompt);
        Ok(command)
    }
}

fn parse_answer<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    let answer: Result<T, String> = serde_json::from_slice(line).context("its answer is malformed")?;
    answer.map_err(|cause| anyhow!(cause))
}

async fn send_and_receive(
    helper: &mut (impl AsyncBufRead + AsyncWrite + Unpin),
    request: &str,
    files: Vec<File>,
) -> Result<Vec<u8>> {
    send(helper, request.as_bytes()).await?;
    for file in files {
        let mut file = BufReader::with_capacity(FILE_PIECE, file);
        while let piece @ [_, ..] = file.fill_buf().await? {
            let length = piece.len();
            send(helper, piece).await?;
            file.consume(length);
        }
    }
    receive_line(helper).await
}

async fn send(helper: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<()> {
    let Ok(written) = timeout(PATIENCE, helper.write_all(bytes)).await else {
        bail!("it has stopped reading what secmpi sends")
    };
    match written {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => bail!("it ended"),
        written => Ok(written?),
    }
}

async fn receive_line(helper: &mut (impl AsyncBufRead + Unpin)) -> Result<Vec<u8>> {
    let mut line = Vec::new();
    let mut output = helper.take(MAX_ANSWER);
    let Ok(read) = timeout(PATIENCE, output.read_until(b'\n', &mut line)).await else { bail!("it does not answer") };
    read?;
    if line.ends_with(b"\n") {
        return Ok(line);
    }
    ensure!(output.limit() > 0, "the login keeps printing: check the host's login scripts");
    bail!("it ended")
}
