//! The VM host: what the batch script starts on each node in place of an agent, when the job is to run in VMs.
//!
//! Its life has two parts. First it waits for its owner, who starts the VM through it. Then it answers that VM, and it
//! ends when the VM has stopped. [`secmpi_proto::vm_host`] has the requests of both parts.

mod guest;
mod helper;
pub(crate) mod relay;

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::stream::{self, LocalBoxStream, StreamExt};
use secmpi_node_runtime::spawn_logged;
use secmpi_proto::frame::receive;
use secmpi_proto::login::FAILED;
use secmpi_proto::vm_host::{AttendVm, GetResources, OpenHelper, Resources, VmHostRequest};
use secmpi_session::{Connection, Pipe, accept_call, reply};
use secmpi_wire::{PublicKey, SigningKey};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use super::variables::number_in;
use crate::login;
use crate::one_peer::OnePeer;
use crate::runtime::block_on;
use guest::Guest;
use helper::Helper;

#[derive(clap::Args)]
pub(crate) struct VmHostArgs {
    /// The submission's directory
    submission: PathBuf,
    /// Obey this public key
    #[arg(long, value_name = "KEY")]
    owner: PublicKey,
    /// Await the owner this long
    #[arg(long, value_name = "SECONDS")]
    patience: u64,
    /// The memory that Slurm has allocated on this node
    #[arg(long, value_name = "MIB")]
    memory_per_node: Option<u64>,
    /// The memory that Slurm has allocated for each CPU
    #[arg(long, value_name = "MIB")]
    memory_per_cpu: Option<u64>,
}

struct VmHost {
    args: VmHostArgs,
    key: Arc<SigningKey>,
    /// The VM lives no longer than this.
    helper: Option<Helper>,
}

pub(crate) fn run(args: VmHostArgs) -> Result<()> {
    let mut host = VmHost { args, key: Arc::new(SigningKey::generate()?), helper: None };
    block_on(async {
        let served = host.serve().await;
        if served.is_err() {
            writeln!(io::stdout(), "\n{FAILED}")?;
        }
        // Slurm kills what a step leaves behind, and the VM's files would then stay on the node.
        let ended = host.end_vm().await;
        served.and(ended)
    })
}

impl VmHost {
    async fn serve(&mut self) -> Result<()> {
        let mut terminations = signal(SignalKind::terminate())?;
        for (kind, name) in [(SignalKind::user_defined1(), "SIGUSR1"), (SignalKind::user_defined2(), "SIGUSR2")] {
            spawn_logged("signals", say_that_it_is_dropped(kind, name));
        }
        let mut owners = self.listen().await?;
        let guest = tokio::select! {
            guest = self.obey_owners(&mut owners) => guest?,
            _ = terminations.recv() => return Err(anyhow!("the node was told to end before its VM had the job")),
        };

        let helper = self.helper.as_mut().context("the owner has started no VM")?;
        // The owner may have to connect again to get its last reply.
        spawn_logged("owner's return", async move {
            owners.for_each(async |pipe| pipe.close("the VM has its job")).await;
            Ok(())
        });
        spawn_logged("VM's requests", guest.answer_all(terminations));
        helper.until_vm_has_stopped().await
    }

    /// Says where this process listens, as an agent would, and returns the sessions that its owner begins.
    async fn listen(&self) -> Result<LocalBoxStream<'static, Pipe>> {
        // The usual port is left for the VM.
        let tcp = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)).await.context("cannot listen for the owner")?;
        let steps = login::listen(self.key.public())?;
        login::announce(self.key.public(), tcp.local_addr()?.port(), None)?;

        let owner = OnePeer::new(self.key.clone(), self.args.owner);
        let by_tcp = owner.sessions(async move || Ok(tcp.accept().await?.0));
        let by_step = owner.sessions(async move || Ok(steps.accept().await?.0));
        Ok(stream::select(by_tcp, by_step).boxed_local())
    }

    /// Returns once the VM has its job. A command that takes the place of a killed one begins again from the start.
    async fn obey_owners(&mut self, owners: &mut LocalBoxStream<'static, Pipe>) -> Result<Guest> {
        let patience = self.args.patience;
        let first = timeout(Duration::from_secs(patience), owners.next()).await;
        let mut session = first.ok().with_context(|| format!("the owner did not come within {patience} s"))?;
        loop {
            let pipe = session.context("the listener has ended")?;
            tokio::select! {
                guest = self.obey(pipe.clone()) => return guest,
                newer = owners.next() => session = newer,
            }
            pipe.close("another command of the owner's has taken the node over");
            self.end_vm().await?;
        }
    }

    async fn obey(&mut self, pipe: Pipe) -> Result<Guest> {
        let (_connection, mut incoming) = Connection::server(pipe);
        // The owner closes each stream before it opens the next.
        loop {
            let mut stream = incoming.recv().await.context("the owner left before the VM had the job")?;
            match receive(&mut stream).await? {
                VmHostRequest::GetResources(GetResources) => {
                    reply::<GetResources>(&mut stream, self.resources()).await?;
                }
                VmHostRequest::OpenHelper(OpenHelper) => {
                    let started = Helper::start(&self.args.submission).await;
                    // After a refusal this process stays, so that the owner gets to read it.
                    if let Ok(helper) = accept_call::<OpenHelper, _>(&mut stream, started).await {
                        self.helper.insert(helper).carry_calls(stream).await;
                    }
                }
                VmHostRequest::AttendVm(request) => {
                    let connected = Guest::connect(self.key.clone(), request).await;
                    if let Ok(guest) = accept_call::<AttendVm, _>(&mut stream, connected).await {
                        return Ok(guest);
                    }
                }
            }
        }
    }

    fn resources(&self) -> Result<Resources> {
        let cpus = number_in("SLURM_CPUS_ON_NODE")?.context("Slurm has not set SLURM_CPUS_ON_NODE")?;
        let for_all_cpus = self.args.memory_per_cpu.map(|each| each * u64::from(cpus));
        // To Slurm, 0 means all that the node has.
        let memory_mib = self.args.memory_per_node.or(for_all_cpus).filter(|&size| size > 0);
        Ok(Resources { cpus, memory_mib })
    }

    async fn end_vm(&mut self) -> Result<()> {
        match self.helper.take() {
            Some(helper) => helper.end().await,
            None => Ok(()),
        }
    }
}

/// With any other signal than `SIGTERM`, a host could steer the program without a trace in the job's status.
async fn say_that_it_is_dropped(kind: SignalKind, name: &str) -> Result<()> {
    let mut arrivals = signal(kind)?;
    while arrivals.recv().await.is_some() {
        eprintln!("secmpi-agent: {name} does not reach a program in a VM: send it with `secmpi exec`");
    }
    Ok(())
}
