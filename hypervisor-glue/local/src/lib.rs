//! Simulated nodes on one machine, without root.
//!
//! Each node has its own network, host name, process IDs, System V IPC, `/dev/shm` and software TPM, and shares the
//! caller's user and files. A bridge joins the nodes; neither the caller nor the outside world is on it. Namespaces
//! cannot be entered from a process with threads, so the helper program `secmpi-local` does that work. It ends
//! everything when it gets a byte on its standard input, or that closes, as it does when the caller is killed.

mod plan;

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use plan::Report;
pub use plan::{Captured, MAX_NODES, TCTI};

/// Why local nodes could not be started or stopped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the number of local nodes must be from 1 to {MAX_NODES}, not {0}")]
    Count(usize),
    #[error("cannot run {}: {cause}; build or install secmpi again", .path.display())]
    Helper { path: PathBuf, cause: io::Error },
    #[error("local nodes: {0}")]
    Failed(String),
    #[error("local nodes: the helper program ended unexpectedly")]
    Vanished,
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
    hub: Child,
    reports: BufReader<ChildStdout>,
    nodes: Vec<Node>,
    ek_ca: Option<Vec<u8>>,
}

/// One node of a [`Cluster`].
#[derive(Clone, Debug)]
pub struct Node {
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
        let mut hub = Command::new(helper)
            .args(["hub", &options.nodes.to_string(), if options.tpm { "tpm" } else { "no-tpm" }])
            .args(&options.capture)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // It reports its failures on standard output, and must not hold a pipe of the caller's open after `leave`.
            .stderr(Stdio::null())
            // Ctrl-C is the caller's to handle: it may need the nodes while it winds the job down.
            .process_group(0)
            .spawn()
            .map_err(|cause| Error::Helper { path: helper.into(), cause })?;
        let reports = BufReader::new(hub.stdout.take().ok_or(Error::Vanished)?);
        let mut cluster = Self { helper: helper.into(), hub, reports, nodes: Vec::new(), ek_ca: None };
        let Report::Ready { inits, ek_ca } = cluster.next_report()? else { return Err(Error::Vanished) };
        let node = |(index, init)| Node {
            helper: helper.into(),
            init,
            name: plan::name(index),
            address: plan::address(index),
        };
        cluster.nodes = inits.into_iter().enumerate().map(node).collect();
        cluster.ek_ca = ek_ca;
        Ok(cluster)
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The DER certificate of the authority, made for this cluster alone, that certified the endorsement keys.
    pub fn ek_ca(&self) -> Option<&[u8]> {
        self.ek_ca.as_deref()
    }

    /// A command that runs beside the bridge `br0` with the right to change it. Each port bears its node's name.
    pub fn switch_command(&self, program: impl AsRef<OsStr>) -> Command {
        enter(&self.helper, self.hub.id(), "admin", program.as_ref())
    }

    /// Ends every process in the nodes, and completes the capture if there is one.
    pub fn stop(mut self) -> Result<Option<Captured>, Error> {
        self.ask_to_stop();
        match self.next_report()? {
            Report::Stopped(captured) => Ok(captured),
            _ => Err(Error::Vanished),
        }
    }

    /// A descriptor that keeps the nodes running, even after [`Cluster::leave`] or the death of this process.
    pub fn lifeline(&self) -> io::Result<OwnedFd> {
        self.hub.stdin.as_ref().ok_or(io::ErrorKind::BrokenPipe)?.as_fd().try_clone_to_owned()
    }

    /// Lets the nodes run until every lifeline is closed.
    pub fn leave(mut self) {
        self.hub.stdin = None;
    }

    fn ask_to_stop(&mut self) {
        let _ = self.hub.stdin.as_mut().map(|input| input.write_all(&[0]));
    }

    fn next_report(&mut self) -> Result<Report, Error> {
        let mut line = String::new();
        self.reports.read_line(&mut line).map_err(|_| Error::Vanished)?;
        match serde_json::from_str(&line).map_err(|_| Error::Vanished)? {
            Report::Failed(cause) => Err(Error::Failed(cause)),
            report => Ok(report),
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.hub.stdin.is_some() {
            self.ask_to_stop();
            let _ = self.hub.wait();
        }
    }
}

impl Node {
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

    /// Like [`Node::command`], with the right to change the node's network, mounts and host name.
    pub fn admin_command(&self, program: impl AsRef<OsStr>) -> Command {
        enter(&self.helper, self.init, "admin", program.as_ref())
    }
}

fn enter(helper: &Path, pid: u32, rights: &str, program: &OsStr) -> Command {
    let mut command = Command::new(helper);
    command.args(["enter", &pid.to_string(), rights]).arg(program);
    command
}
