//! A job's life on the owner's machine: `secmpi run` and `secmpi shell`.

pub(crate) mod arguments;
mod conclude;
pub(crate) mod detached;
mod enrol;
mod plan;
mod signals;
mod staging;
mod state;
mod supervise;
pub(crate) mod trial;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::join_all;
use secmpi_channel::Stream;
use secmpi_proto::control::{PortRange, Program, Request};
use secmpi_wire::Suite;
use serde::de::DeserializeOwned;

use crate::console::{block_on, by_message};
use crate::nodes::{self, Link, Links, NodeArgs, Nodes};
use crate::{arm, console, receipt};
use signals::Signals;
use state::State;

#[derive(clap::Args)]
#[command(override_usage = "secmpi run NODES [OPTIONS] [MPIRUN OPTIONS] PROGRAM [ARGS]")]
pub(crate) struct RunArgs {
    /// mpirun's options, then the program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    mpirun_arguments: Vec<OsString>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub(crate) struct ShellArgs {
    /// Run this command instead of reading commands
    #[arg(short, long, value_name = "COMMAND")]
    command: Option<OsString>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
struct Options {
    /// Write the job's signed receipt, in JSON
    #[arg(long, value_name = "FILE")]
    receipt: Option<PathBuf>,
    /// Use this mpirun, at the same path on every node [default: the one in PATH]
    #[arg(long, value_name = "PATH")]
    mpirun: Option<PathBuf>,
    /// Encrypt MPI's traffic with aegis-128x2, aes-256-gcm or chacha20-poly1305
    #[arg(long, value_name = "NAME", default_value = Suite::default().name())]
    suite: Suite,
    /// Let ranks listen only on these ports
    #[arg(long, value_name = "FIRST-LAST")]
    ports: Option<PortRange>,
    /// Copy this file or directory into every node's private working directory; repeat it for more
    #[arg(long, value_name = "PATH")]
    stage_in: Vec<PathBuf>,
    /// Bring this file or directory back from there when the program ends; repeat it for more
    #[arg(long, value_name = "PATH")]
    stage_out: Vec<PathBuf>,
    /// Print the job's ID and let it run on; see `secmpi attach`, `status` and `stop`
    #[arg(long)]
    detach: bool,
    /// Have this attestation service admit the nodes [default: the one within secmpi]
    #[arg(long, value_name = "KEY@HOST:PORT")]
    attest: Option<String>,
    /// Save every packet between local nodes, in pcap format
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    #[command(flatten)]
    nodes: NodeArgs,
}

/// A job whose nodes were admitted.
struct Job {
    state: State,
    /// In the order of the state's nodes, each with the reason if it cannot be reached.
    links: Vec<Result<Link, String>>,
}

impl Job {
    fn name(&self, node: usize) -> &str {
        &self.state.nodes[node].name
    }

    fn link(&self, node: usize) -> Result<&Link> {
        self.links[node].as_ref().map_err(|why| anyhow!("{why}"))
    }

    /// Sends a request to one node. The caller names the node in an error.
    async fn call<T: DeserializeOwned>(&self, node: usize, request: &Request) -> Result<(T, Stream)> {
        Ok(self.link(node)?.connection.call(request).await?)
    }

    async fn call_first<T: DeserializeOwned>(&self, request: &Request) -> Result<(T, Stream)> {
        self.call(0, request).await.with_context(|| self.name(0).to_owned())
    }

    /// Sends a request to all nodes at once, and returns each one's reply.
    async fn call_all<T: DeserializeOwned>(&self, request: &Request) -> Vec<Result<T>> {
        join_all((0..self.links.len()).map(async |node| Ok(self.call(node, request).await?.0))).await
    }

    /// Records the job, and lets it outlive this process on these nodes.
    async fn detach(&mut self, nodes: &[usize]) -> Result<()> {
        let before: Vec<bool> = self.state.nodes.iter().map(|node| node.is_detached).collect();
        nodes.iter().for_each(|&node| self.state.nodes[node].is_detached = true);
        if let Err(error) = self.state.save() {
            self.state.nodes.iter_mut().zip(before).for_each(|(node, before)| node.is_detached = before);
            return Err(error);
        }
        let replies = join_all(nodes.iter().map(|&node| self.call::<()>(node, &Request::Detach))).await;
        all_nodes(nodes.iter().map(|&node| self.name(node)), replies).map(drop)
    }
}

/// All nodes' results, or an error that names the nodes that failed, with one line for each cause.
fn all_nodes<'a, T>(names: impl Iterator<Item = &'a str>, results: Vec<Result<T>>) -> Result<Vec<T>> {
    let (mut values, mut failures) = (Vec::new(), Vec::new());
    for (name, result) in names.zip(results) {
        match result {
            Ok(value) => values.push(value),
            Err(error) => failures.push((name, format!("{error:#}"))),
        }
    }
    ensure!(failures.is_empty(), "{}", by_message(failures).join("\n"));
    Ok(values)
}

impl Options {
    /// The plan and the job's record hold these paths as text.
    fn check_names(&self) -> Result<()> {
        let is_recorded = self.detach || !self.stage_out.is_empty();
        let here = (is_recorded || self.stage_in.is_empty()).then(std::env::current_dir).transpose()?;
        let receipt = self.receipt.iter().filter(|_| is_recorded);
        for path in here.iter().chain(&self.stage_out).chain(&self.mpirun).chain(receipt) {
            ensure!(path.to_str().is_some(), "{} is not UTF-8: rename it", path.display());
        }
        Ok(())
    }

    /// `None` unless the nodes are those of an Arm cluster.
    fn for_arm(&self) -> Result<Option<arm::RunOptions<'_>>> {
        let Some(cluster) = self.nodes.cluster.as_deref().filter(|path| arm::Cluster::is_at(path)) else {
            return Ok(None);
        };
        let plain = matches!(self, Self { mpirun: None, ports: None, detach: false, attest: None, capture: None, .. });
        ensure!(
            plain && self.stage_in.is_empty() && self.stage_out.is_empty(),
            "an Arm cluster takes only --policy, --receipt and --suite, and mpirun's -np and -x"
        );
        let (policy, receipt) = (self.nodes.policy.as_deref(), self.receipt.as_deref());
        Ok(Some(arm::RunOptions { cluster, policy, receipt, suite: self.suite }))
    }
}

pub(crate) fn run(args: RunArgs) -> Result<ExitCode> {
    if let Some(options) = args.options.for_arm()? {
        return arm::run(options, args.mpirun_arguments);
    }
    let arguments = staging::staged_arguments(args.mpirun_arguments, &args.options.stage_in);
    start(&args.options, Program::Mpirun(arguments))
}

pub(crate) fn shell(args: ShellArgs) -> Result<ExitCode> {
    ensure!(args.options.for_arm()?.is_none(), "a Kitten VM has no shell: use `secmpi run`");
    ensure!(args.command.is_some() || !args.options.detach, "a detached shell has no input: give it a command with -c");
    start(&args.options, Program::Shell(args.command))
}

/// How a command left its job.
struct Ending {
    code: u8,
    /// The job's directory on the first node, if the nodes still hold the job.
    kept: Option<PathBuf>,
}

fn start(options: &Options, program: Program) -> Result<ExitCode> {
    let staging = staging::Paths::check(&options.stage_in, &options.stage_out)?;
    options.check_names()?;
    options.receipt.as_deref().map(receipt::check_destination).transpose()?;
    if !options.stage_in.is_empty() && options.stage_out.is_empty() {
        console::note(
            "warning: without --stage-out, whatever the job writes in its working directory is erased with it",
        );
    }
    let links = Links::new(secmpi_attest::owner_key()?);
    let nodes = options.nodes.resolve(options.capture.as_deref())?;
    enrol::allow_descriptors_for(nodes.targets.len());
    let ending = block_on(async {
        let ending = live(options, &nodes, &links, staging, program).await;
        match ending {
            Ok(Ending { kept: Some(_), .. }) => links.leave(),
            _ => links.end().await,
        }
        ending
    });
    if let Some(directory) = options.nodes.cluster.as_ref().filter(|_| !matches!(ending, Ok(Ending { code: 0, .. }))) {
        crate::vm::stopped_nodes(directory).iter().for_each(console::note);
    }
    let ending = ending?;
    match (nodes.local, ending.kept) {
        (Some(cluster), Some(directory)) => nodes::leave_local(cluster, &directory)?,
        (Some(cluster), None) => nodes::stop_local(cluster)?,
        (None, _) => {}
    }
    Ok(ending.code.into())
}

async fn live(
    options: &Options,
    nodes: &Nodes,
    links: &Links,
    staging: staging::Paths,
    program: Program,
) -> Result<Ending> {
    let mut signals = Signals::new()?;
    let prepare = async {
        let (mut job, verifier) = enrol::enrol(options, nodes, links, staging.outputs).await?;
        job.state.staged_in = staging::stage_in(&job, &staging.inputs).await?;
        anyhow::Ok((job, verifier))
    };
    let (mut job, verifier) = tokio::select! {
        prepared = prepare => prepared?,
        code = signals.interruption() => return Ok(Ending { code, kept: None }),
    };
    job.state.is_mpirun = matches!(program, Program::Mpirun(_));
    if options.detach {
        job.call_first::<()>(&Request::RunDetached(program)).await?;
        job.detach(&Vec::from_iter(0..job.links.len())).await.inspect_err(|_| job.state.forget())?;
        let _ = console::print(&job.state.short_id());
        console::note(format_args!(
            "detached; for its output and results, run: secmpi attach {}",
            job.state.short_id()
        ));
        return Ok(Ending { code: 0, kept: Some(job.state.nodes[0].directory.clone()) });
    }
    let watched = supervise::run(&job, program, &verifier, &mut signals).await?;
    conclude::conclude(job, watched, links, &mut signals).await
}
