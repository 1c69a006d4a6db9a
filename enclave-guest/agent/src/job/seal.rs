//! Sealing a finished job's output and results into the cluster's storage. [`secmpi_proto::sealed`] has the format.

use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Stdio;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use rustix::io::{FdFlags, fcntl_setfd};
use secmpi_node::Event;
use secmpi_proto::control::SealAtEnd;
use secmpi_proto::frame::{self, receive, send};
use secmpi_proto::sealed::{self, SealedStatus, SealerInput};
use secmpi_proto::status::{Sealing, Status};
use secmpi_proto::stdio::Bytes;
use secmpi_proto::vm_host::OpenResultStore;
use secmpi_session::splice;
use secmpi_stage::{Recording, Wanted};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::state::Job;
use super::volume_process::socket_pair;
use super::{files, volume};

/// The size of the store's chunks.
const PIECE: usize = 1 << 20;

/// Starts the process that will write the snapshot, so that a store which this node cannot use fails the job now.
pub(crate) async fn prepare(job: &Rc<Job>, request: SealAtEnd) -> Result<()> {
    let wanted: Option<Wanted> = frame::read(&mut &request.wanted.0[..], request.wanted.0.len())?;
    let advice = "cannot keep results in the cluster's storage: name a directory that all nodes share with --storage";
    let through_host = open_hosts_store(job).await?;
    // An agent that is root must not write wherever an owner tells it to.
    let may_open_directories = !job.local.member()?.user.is_another();
    ensure!(
        through_host.is_some() || may_open_directories,
        "this node's agent is not the job's user, so it cannot seal"
    );
    let mut sealer = Sealer::start(&request.ticket, through_host).await.context(advice)?;
    job.handle(Event::WillSeal);

    let sealed = job.clone();
    job.spawn("sealing", async move {
        sealed.until_sealing().await;
        let result = seal(&sealed, &mut sealer, wanted.as_ref()).await;
        sealed.handle(Event::Sealed(result.map_err(|error| format!("{error:#}"))));
        Ok(())
    });
    Ok(())
}

/// In a VM, returns a socket that leads to the store by way of the VM's host.
async fn open_hosts_store(job: &Job) -> Result<Option<OwnedFd>> {
    let Some(host) = job.local.host.get() else { return Ok(None) };
    let store = host.open(OpenResultStore).await.context("the VM cannot reach its host")?;
    let (near, far) = socket_pair()?;
    job.spawn("results' store", async move {
        splice(near, store).await;
        Ok(())
    });
    Ok(Some(far))
}

async fn seal(job: &Rc<Job>, sealer: &mut Sealer, wanted: Option<&Wanted>) -> Result<()> {
    let member = job.local.member()?;
    let mut status = Status { sealing: Sealing::Done, ..job.last_status() };
    job.local.measure(&mut status);
    if member.plan.volume.is_some() && member.is_first() {
        status.volume = volume::take_last_snapshot(job.clone()).await.context("the volume's last snapshot failed")?;
    }

    let mut recording = Recording::default();
    let record_files = async |mut contents: DuplexStream| {
        if let Some(wanted) = wanted.filter(|_| !status.has_lost_files) {
            recording = secmpi_stage::record(&ThisNode(job), wanted, &mut contents).await?;
        }
        Ok(())
    };
    sealer.add_written(sealed::CONTENTS, record_files).await?;
    sealer.add(sealed::LISTING, &serde_json::to_vec(&recording)?[..]).await?;
    sealer.add_written(sealed::OUTPUT, async |mut output| job.copy_output(&mut output).await).await?;
    let status = SealedStatus { version: sealed::VERSION, status };
    sealer.add(sealed::STATUS, &serde_json::to_vec(&status)?[..]).await?;
    sealer.send(&SealerInput::Commit).await?;
    sealer.answer().await
}

/// This node's files, as its owner would reach them.
struct ThisNode<'a>(&'a Job);

impl secmpi_stage::Nodes for ThisNode<'_> {
    fn count(&self) -> usize {
        1
    }

    fn name(&self, _node: usize) -> &str {
        "this node"
    }

    async fn open(&self, _node: usize) -> Result<impl AsyncRead + AsyncWrite + Unpin> {
        let helper = files::start_server(self.0).await?;
        let (near, far) = tokio::io::duplex(PIECE);
        self.0.spawn("files to seal", files::connect(helper, far));
        Ok(near)
    }

    fn note(&self, message: &str) {
        tracing::debug!("{message}");
    }
}

struct Sealer {
    /// Dropping it kills the process.
    _process: Child,
    input: ChildStdin,
    output: ChildStdout,
}

impl Sealer {
    async fn start(ticket: &Bytes, through_host: Option<OwnedFd>) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("seal").stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        if let Some(socket) = through_host {
            command.arg(format!("--through={}", socket.as_raw_fd()));
            // SAFETY: between fork and exec, the closure only makes a system call.
            unsafe { command.pre_exec(move || Ok(fcntl_setfd(&socket, FdFlags::empty())?)) };
        }
        let mut process = command.spawn()?;
        let input = process.stdin.take().expect("it was asked for");
        let output = process.stdout.take().expect("it was asked for");
        let mut sealer = Self { _process: process, input, output };
        sealer.input.write_all(&ticket.0).await?;
        sealer.answer().await?;
        Ok(sealer)
    }

    async fn answer(&mut self) -> Result<()> {
        let answer: Result<(), String> = receive(&mut self.output).await.context("the sealing process has ended")?;
        answer.map_err(anyhow::Error::msg)
    }

    async fn send(&mut self, message: &SealerInput) -> Result<()> {
        let sent = send(&mut self.input, message).await;
        if sent.is_err() {
            // The process has given up, and has said why.
            self.answer().await?;
        }
        Ok(sent?)
    }

    /// Adds a file with all that `contents` gives.
    async fn add(&mut self, name: &str, mut contents: impl AsyncRead + Unpin) -> Result<()> {
        self.send(&SealerInput::File(name.into())).await?;
        loop {
            let mut piece = Vec::with_capacity(PIECE);
            if (&mut contents).take(PIECE as u64).read_to_end(&mut piece).await? == 0 {
                return Ok(());
            }
            self.send(&SealerInput::Data(Bytes(piece))).await?;
        }
    }

    /// Adds a file with all that `write` writes to its stream.
    async fn add_written(&mut self, name: &str, write: impl AsyncFnOnce(DuplexStream) -> Result<()>) -> Result<()> {
        let (writer, reader) = tokio::io::duplex(PIECE);
        tokio::try_join!(write(writer), self.add(name, reader)).map(drop)
    }
}
