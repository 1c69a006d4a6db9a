//! What a node knows and has once it is on the roster, and how it starts the job's processes.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use secmpi_mesh::{Addresses, Router};
use secmpi_proto::plan::Plan;
use secmpi_proto::rank::Grant;
use secmpi_proto::stdio::{Bytes, Output};
use secmpi_sandbox::{Command, Process, Sandbox, User};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::{Receiver, Sender};

use crate::mpi::{AGENT, Mpi};
use crate::runtime::{reader, writer};

const CHUNK: usize = 32 << 10;

pub(crate) struct Member {
    pub plan: Plan,
    pub grant: Arc<Grant>,
    pub user: User,
    pub mpi: Mpi,
    pub sandbox: Sandbox,
    pub addresses: Addresses,
    pub router: Option<Router>,
    /// Where the job's processes start.
    pub directory: PathBuf,
}

/// A process with its standard streams.
pub(crate) struct Started {
    pub process: Process,
    pub input: Sender,
    pub outputs: Outputs,
}

/// Standard output, then standard error; each until it ends.
pub(crate) struct Outputs(pub [Option<Receiver>; 2]);

impl Member {
    pub fn name(&self, node: usize) -> &str {
        &self.grant.roster.nodes[node].name
    }

    pub fn own_name(&self) -> &str {
        self.name(self.grant.node)
    }

    pub fn is_first(&self) -> bool {
        self.grant.node == 0
    }

    /// The private working directory is a link, and the job is told where that leads.
    fn real_directory(&self) -> PathBuf {
        let is_private = self.directory.starts_with(&self.plan.private_directory);
        if is_private { self.sandbox.work_directory() } else { self.directory.clone() }
    }

    pub fn command(&self, program: impl AsRef<OsStr>, arguments: Vec<OsString>, streams: [OwnedFd; 3]) -> Command {
        let directory = self.real_directory();
        let mut environment = self.mpi.environment.clone();
        environment.insert("PWD".into(), directory.clone().into());
        let program = program.as_ref().to_owned();
        Command { program, arguments, environment, directory, umask: self.plan.umask, streams, terminal: false }
    }

    pub async fn start(&self, program: impl AsRef<OsStr>, arguments: Vec<OsString>) -> Result<Started> {
        self.start_with(program.as_ref(), arguments, |_| {}).await
    }

    /// Starts one of the agent's helpers. It needs nothing of the job's working directory, which may be gone.
    pub async fn start_helper(&self, arguments: Vec<OsString>) -> Result<Started> {
        let directory = &self.plan.private_directory;
        self.start_with(directory.join(AGENT).as_ref(), arguments, |command| command.directory = directory.clone())
            .await
    }

    /// As [`Self::start`], with a change to the command.
    pub async fn start_with(
        &self,
        program: &OsStr,
        arguments: Vec<OsString>,
        change: impl FnOnce(&mut Command),
    ) -> Result<Started> {
        let ((stdin, input), (output, stdout), (errors, stderr)) = (io::pipe()?, io::pipe()?, io::pipe()?);
        let streams = [stdin.into(), stdout.into(), stderr.into()];
        let mut command = self.command(program, arguments, streams);
        change(&mut command);
        let outputs = Outputs([Some(reader(output)?), Some(reader(errors)?)]);
        Ok(Started { input: writer(input)?, outputs, process: self.sandbox.spawn(command).await? })
    }
}

impl Outputs {
    /// `None` once both streams have ended.
    pub async fn next(&mut self) -> Option<Output> {
        let [stdout, stderr] = &mut self.0;
        tokio::select! {
            Some(data) = read_from(stdout) => Some(Output::Stdout(data)),
            Some(data) = read_from(stderr) => Some(Output::Stderr(data)),
            else => None,
        }
    }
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
