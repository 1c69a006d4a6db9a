//! Starting a job's processes, and carrying their standard streams.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use secmpi_channel::{Stream, send};
use secmpi_proto::control::{Bytes, Output};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, Join};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::process::{Child, Command};
use tokio::time::Instant;

use crate::keeper::Mark;
use crate::user::User;

const CHUNK: usize = 32 << 10;
/// How long, after a process ends, output is awaited from others that share its streams.
const LINGER: Duration = Duration::from_secs(2);

/// What a terminal may hold beyond what it reports.
const TERMINAL_BUFFER: usize = 64 << 10;

/// The limit that the agent was started with, which is the one that jobs get.
static FILE_LIMIT: OnceLock<Rlimit> = OnceLock::new();

/// The first node holds a few descriptors for every other.
pub(crate) fn raise_file_limit() {
    let limit = FILE_LIMIT.get_or_init(|| getrlimit(Resource::Nofile));
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..*limit });
}

/// A pipe, socket or terminal as a reader and a writer.
pub(crate) fn both_ways(input: OwnedFd, output: OwnedFd) -> io::Result<(Receiver, Sender)> {
    rustix::io::ioctl_fionbio(&input, true)?;
    rustix::io::ioctl_fionbio(&output, true)?;
    Ok((Receiver::from_owned_fd_unchecked(input)?, Sender::from_owned_fd_unchecked(output)?))
}

/// This process's standard input and output as one stream.
pub(crate) fn standard_streams() -> Result<Join<Receiver, Sender>> {
    let (input, output) = (io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?);
    let (input, output) = both_ways(input, output).context("standard input and output must be pipes or sockets")?;
    Ok(tokio::io::join(input, output))
}

/// Makes the commands of one job.
pub(crate) struct Launcher {
    pub environment: BTreeMap<OsString, OsString>,
    /// The working directory, and the one to use if the job's user cannot enter it.
    directories: [CString; 2],
    umask: Mode,
    user: User,
    mark: Mark,
}

impl Launcher {
    pub fn new(
        mut environment: BTreeMap<OsString, OsString>,
        directories: [PathBuf; 2],
        umask: u32,
        user: &User,
        mark: Mark,
    ) -> Result<Self> {
        environment.insert("PWD".into(), directories[0].clone().into());
        let [wanted, fallback] = directories.map(|path| CString::new(path.into_os_string().into_vec()));
        Ok(Self {
            environment,
            directories: [wanted?, fallback?],
            umask: Mode::from_bits_truncate(umask),
            user: user.clone(),
            mark,
        })
    }

    /// A command that runs as the job's user, marked, in a session of its own, and dies with the agent.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.environment);
        let (user, mark, [wanted, fallback]) = (self.user.clone(), self.mark, self.directories.clone());
        let umask = self.umask;
        let prepare = move || {
            rustix::process::umask(umask);
            rustix::process::setsid()?;
            mark.apply()?;
            FILE_LIMIT.get().map_or(Ok(()), |limit| setrlimit(Resource::Nofile, *limit))?;
            user.assume()?;
            rustix::process::chdir(wanted.as_c_str()).or_else(|_| rustix::process::chdir(fallback.as_c_str()))?;
            for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGTSTP, libc::SIGTTIN] {
                // SAFETY: the default action installs no code. The agent or its starter may have ignored these.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: `prepare` only makes system calls.
        unsafe { command.pre_exec(prepare) };
        command
    }
}

/// A process with its standard streams.
pub(crate) struct Running {
    pub child: Child,
    pub stdin: Option<Box<dyn AsyncWrite + Unpin>>,
    /// Standard output, then standard error; each until it ends.
    outputs: [Option<Receiver>; 2],
    ended: Option<(u8, Instant)>,
    /// How much of what the process wrote before it ended may still be unread.
    owed: usize,
}

async fn read_from(source: &mut Option<Receiver>) -> Option<Bytes> {
    let mut chunk = Vec::with_capacity(CHUNK);
    // A terminal reports its end as an error.
    if source.as_mut()?.read_buf(&mut chunk).await.unwrap_or(0) == 0 {
        *source = None;
        return None;
    }
    chunk.shrink_to_fit();
    Some(Bytes(chunk))
}

/// `None` once both streams have ended.
async fn read_either([stdout, stderr]: &mut [Option<Receiver>; 2]) -> Option<Output> {
    tokio::select! {
        Some(data) = read_from(stdout) => Some(Output::Stdout(data)),
        Some(data) = read_from(stderr) => Some(Output::Stderr(data)),
        else => None,
    }
}

pub(crate) fn spawn(command: &mut Command) -> Result<Child> {
    let child = command.spawn().with_context(|| format!("cannot run {}", command.as_std().get_program().display()))?;
    crate::orphans::claim(&child);
    Ok(child)
}

impl Running {
    pub fn piped(command: &mut Command) -> Result<Self> {
        let mut child = spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))?;
        let stdin = child.stdin.take().map(|pipe| Box::new(pipe) as _);
        let stdout = child.stdout.take().map(|pipe| Receiver::from_owned_fd(pipe.into_owned_fd()?)).transpose()?;
        let stderr = child.stderr.take().map(|pipe| Receiver::from_owned_fd(pipe.into_owned_fd()?)).transpose()?;
        Ok(Self { child, stdin, outputs: [stdout, stderr], ended: None, owed: 0 })
    }

    pub fn on_terminal(child: Child, terminal: &OwnedFd) -> Result<Self> {
        let (output, input) = both_ways(terminal.try_clone()?, terminal.try_clone()?)?;
        Ok(Self { child, stdin: Some(Box::new(input)), outputs: [Some(output), None], ended: None, owed: 0 })
    }

    /// The next piece of output, and in the end the exit status.
    pub async fn next(&mut self) -> Output {
        loop {
            if let Some((code, deadline)) = self.ended {
                return self.next_after_end(deadline).await.unwrap_or(Output::Exit(code));
            }
            tokio::select! {
                Some(output) = read_either(&mut self.outputs) => return output,
                status = self.child.wait() => {
                    let code = status.ok().and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
                    self.ended = Some((code.unwrap_or(1) as u8, Instant::now() + LINGER));
                }
            }
            let unread =
                self.outputs.iter().flatten().map(|pipe| rustix::io::ioctl_fionread(pipe).unwrap_or(0) as usize);
            self.owed = unread.sum::<usize>() + TERMINAL_BUFFER;
        }
    }

    /// What the process left unread is delivered however slow the reader is, but a background writer cannot go on.
    async fn next_after_end(&mut self, deadline: Instant) -> Option<Output> {
        if self.owed == 0 && Instant::now() >= deadline {
            return None;
        }
        let output = tokio::time::timeout_at(deadline, read_either(&mut self.outputs)).await.ok()??;
        if let Output::Stdout(data) | Output::Stderr(data) = &output {
            self.owed = self.owed.saturating_sub(data.0.len());
        }
        Some(output)
    }

    /// Feeds the process from `stream` and sends its [`Output`] back. Returns its exit status.
    pub async fn relay(mut self, stream: Stream) -> Result<u8> {
        let (mut input, mut output) = tokio::io::split(stream);
        let stdin = self.stdin.take();
        let feed = async {
            if let Some(mut stdin) = stdin {
                let _ = tokio::io::copy(&mut input, &mut stdin).await;
            }
            std::future::pending().await
        };
        let drain = async {
            loop {
                let next = self.next().await;
                send(&mut output, &next).await?;
                if let Output::Exit(code) = next {
                    return Ok(code);
                }
            }
        };
        tokio::select! {
            code = drain => code,
            never = feed => never,
        }
    }

    /// Sends standard output alone, as it is.
    pub async fn copy_stdout(mut self, stream: &mut Stream) -> Result<()> {
        while let Some(chunk) = read_from(&mut self.outputs[0]).await {
            stream.write_all(&chunk.0).await?;
        }
        Ok(())
    }
}
