//! Starting a supervisor, and deciding how long it lives.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use super::client::SupervisorClient;
use super::error::SupervisorError;
use super::messages::{CaptureSummary, NodeStatus};

/// A supervisor that this process has started. Its nodes end when this is dropped, unless they are kept or left.
#[derive(Debug)]
pub struct StartedSupervisor {
    client: SupervisorClient,
    /// `None` once it is no longer this value's to end.
    process: Option<Child>,
}

impl StartedSupervisor {
    /// Runs a supervisor program, and waits until it takes requests. The caller chooses its standard error.
    pub fn spawn(mut command: Command) -> Result<(Self, Vec<NodeStatus>), SupervisorError> {
        let program = PathBuf::from(command.get_program());
        let cannot_run = |cause| SupervisorError::Spawn { program: program.clone(), cause };
        let (ours, theirs) = UnixStream::pair().map_err(cannot_run)?;
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        // A session of its own keeps Ctrl-C from it: the caller may need the nodes while it winds a job down.
        // SAFETY: between fork and exec, the closure only makes a system call.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        let process = command.spawn().map_err(cannot_run)?;
        // The command holds a copy of the supervisor's end, which would hide the supervisor's death.
        drop(command);

        let mut started = Self { client: SupervisorClient::over(ours), process: Some(process) };
        let nodes = started.client.await_start()?;
        Ok((started, nodes))
    }

    pub fn client(&mut self) -> &mut SupervisorClient {
        &mut self.client
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("only methods that consume the value take the process").id()
    }

    /// Lets the nodes run until a later command ends them. Returns the process, which need not be waited for.
    pub fn keep(mut self) -> Result<Child, SupervisorError> {
        self.client.keep()?;
        Ok(self.process.take().expect("only methods that consume the value take the process"))
    }

    /// A descriptor that keeps the nodes running, even after [`Self::leave`] or the death of this process.
    pub fn lifeline(&self) -> io::Result<OwnedFd> {
        self.client.socket().try_clone().map(OwnedFd::from)
    }

    /// Lets the nodes run until every lifeline is closed.
    pub fn leave(mut self) {
        self.process = None;
    }

    /// Ends the nodes, and gives the summary of their packet capture if there is one.
    pub fn stop(mut self) -> Result<Option<CaptureSummary>, SupervisorError> {
        self.end()
    }

    fn end(&mut self) -> Result<Option<CaptureSummary>, SupervisorError> {
        let Some(mut process) = self.process.take() else { return Ok(None) };
        let outcome = self.client.down();
        if outcome.is_err() {
            // It may be stuck. Its nodes cannot outlive it.
            process.kill().map_err(SupervisorError::Unreachable)?;
        }
        process.wait().map_err(SupervisorError::Unreachable)?;
        outcome
    }
}

impl Drop for StartedSupervisor {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            tracing::debug!(%error, "a supervisor did not end as asked");
        }
    }
}
