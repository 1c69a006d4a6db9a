//! Simulated nodes on one machine, without root.
//!
//! Each node has its own network, host name, process IDs, System V IPC, `/dev/shm` and software TPM, and shares the
//! caller's user and files. A bridge joins the nodes; neither the caller nor the outside world is on it. Namespaces
//! cannot be entered from a process with threads, so the helper program `secmpi-local` does that work. It is the nodes'
//! supervisor, and ends them when it is asked to, or when the caller is killed.

mod plan;

use std::ffi::OsStr;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use secmpi_glue::supervisor::{CaptureSummary, NodeState, NodeStatus, StartedSupervisor, SupervisorError};

pub use plan::{MAX_NODES, TCTI};

/// Why local nodes could not be started or stopped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the number of local nodes must be from 1 to {MAX_NODES}, not {0}")]
    Count(usize),
    #[error("local nodes: {0}")]
    Supervisor(SupervisorError),
}

// Not `#[from]`, which would have the cause printed twice: in the message, and as its source.
impl From<SupervisorError> for Error {
    fn from(error: SupervisorError) -> Self {
        Self::Supervisor(error)
    }
}

/// What to start.
#[derive(Clone, Debug)]
pub struct Options {
    pub nodes: usize,
    /// Give each node a software TPM at [`TCTI`], with a certified P-256 endorsement key.
    pub tpm: bool,
    /// Write every packet between the nodes to this pcap file.
    pub capture: Option<PathBuf>,
}

/// Running nodes. Dropping it ends every process in them.
#[derive(Debug)]
pub struct Cluster {
    helper: PathBuf,
    supervisor: StartedSupervisor,
    nodes: Vec<LocalNode>,
    ek_ca: Option<Vec<u8>>,
}

/// One node of a [`Cluster`].
#[derive(Clone, Debug)]
pub struct LocalNode {
    helper: PathBuf,
    init: u32,
    name: String,
    address: Ipv4Addr,
}

impl Cluster {
    /// Starts the nodes with the `secmpi-local` program at `helper`, and returns when their links and TPMs work.
    pub fn start(helper: &Path, options: &Options) -> Result<Self, Error> {
        if !(1..=MAX_NODES).contains(&options.nodes) {
            return Err(Error::Count(options.nodes));
        }
        let mut command = Command::new(helper);
        command.args(["hub", &options.nodes.to_string(), if options.tpm { "tpm" } else { "no-tpm" }]);
        command.args(&options.capture);
        // Its replies carry its failures, and it must not hold a pipe of the caller's open after `leave`.
        command.stderr(Stdio::null());
        let (mut supervisor, statuses) = StartedSupervisor::spawn(command)?;
        let ek_ca = supervisor.client().tpm_authority()?;
        let nodes =
            statuses.into_iter().map(|status| LocalNode::from_status(helper, status)).collect::<Result<_, _>>()?;
        Ok(Self { helper: helper.into(), supervisor, nodes, ek_ca })
    }

    pub fn nodes(&self) -> &[LocalNode] {
        &self.nodes
    }

    /// The DER certificate of the authority, made for this cluster alone, that certified the endorsement keys.
    pub fn ek_ca(&self) -> Option<&[u8]> {
        self.ek_ca.as_deref()
    }

    /// A command that runs beside the bridge `br0` with the right to change it. Each port bears its node's name.
    pub fn switch_command(&self, program: impl AsRef<OsStr>) -> Command {
        enter(&self.helper, self.supervisor.pid(), "admin", program.as_ref())
    }

    /// Ends every process in the nodes, and completes the capture if there is one.
    pub fn stop(self) -> Result<Option<CaptureSummary>, Error> {
        Ok(self.supervisor.stop()?)
    }

    /// A descriptor that keeps the nodes running, even after [`Cluster::leave`] or the death of this process.
    pub fn lifeline(&self) -> io::Result<OwnedFd> {
        self.supervisor.lifeline()
    }

    /// Lets the nodes run until every lifeline is closed.
    pub fn leave(self) {
        self.supervisor.leave();
    }
}

impl LocalNode {
    fn from_status(helper: &Path, status: NodeStatus) -> Result<Self, SupervisorError> {
        let NodeState::Ready { pid, .. } = status.state else { return Err(SupervisorError::UnexpectedReply) };
        Ok(Self { helper: helper.into(), init: pid, name: status.name, address: status.address })
    }

    /// The host name, which every node resolves.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The address of its interface `eth0`.
    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    /// A command that runs `program` in this node. Arguments, environment, directory, standard streams, signals and
    /// exit status work as for any other command.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        enter(&self.helper, self.init, "user", program.as_ref())
    }

    /// Like [`LocalNode::command`], with the right to change the node's network, mounts and host name.
    pub fn admin_command(&self, program: impl AsRef<OsStr>) -> Command {
        enter(&self.helper, self.init, "admin", program.as_ref())
    }
}

fn enter(helper: &Path, pid: u32, rights: &str, program: &OsStr) -> Command {
    let mut command = Command::new(helper);
    command.args(["enter", &pid.to_string(), rights]).arg(program);
    command
}
