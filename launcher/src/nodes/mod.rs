//! The nodes of a job: which they are, and how each one's agent is reached.

mod agent_sources;
pub(crate) mod allocation;
pub(crate) mod batch_log;
mod bootstrap;
mod cluster_directory;
mod cluster_file;
mod connector;
mod gateway;
mod greeting;
mod guest_host;
pub(crate) mod keeper;
mod link;
mod login;
mod outside;
mod provider;
mod remote_shell;
mod route;
mod step;
mod supervisors;
mod target;
mod vm_host;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use secmpi_attest::Policy;
use secmpi_local::Cluster;
use secmpi_proto::plan::MAX_NODES;
use secmpi_wire::{Assurance, JobId};

use crate::hosts::{self, Host, kubeflow};
use crate::install;
pub(crate) use allocation::Allocation;
pub(crate) use batch_log::StartedAllocation;
pub(crate) use cluster_directory::ClusterDirectory;
use cluster_file::ClusterFile;
pub(crate) use gateway::{Gateway, make_store, open_store};
pub(crate) use guest_host::{GuestHost, HostAccess, HostRecord};
pub(crate) use link::{Link, Links};
use provider::Provider;
use remote_shell::RemoteShell;
pub(crate) use remote_shell::SSH_ARGUMENTS;
pub(crate) use route::Route;
pub(crate) use target::Target;
pub(crate) use vm_host::VmHost;

const ARRAY_INDEX: &str = "SLURM_ARRAY_TASK_ID";

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Nodes (in a Slurm allocation, its hosts by default)")]
pub(crate) struct NodeArgs {
    /// Simulate N nodes on this machine. This is for trying secmpi, and is not confidential
    #[arg(long, value_name = "N", group = "nodes")]
    pub local: Option<usize>,
    /// Log in to these hosts, separated by commas, each written as [USER@]HOST[:SLOTS]
    #[arg(long, short = 'H', value_name = "LIST", group = "nodes")]
    pub host: Option<String>,
    /// Log in to the hosts that this hostfile lists
    #[arg(long, visible_alias = "machinefile", value_name = "FILE", group = "nodes")]
    pub hostfile: Option<PathBuf>,
    /// Use the nodes that DIR/cluster.toml lists, whose agents are already running, and the policy DIR/policy.toml.
    /// `secmpi vm up` and `secmpi cloud up` write such a directory
    #[arg(long, value_name = "DIR", group = "nodes")]
    pub cluster: Option<PathBuf>,
    /// Log in to each host by running `CMD HOST COMMAND` [default: ssh, or srun for the hosts of a Slurm allocation]
    #[arg(long, value_name = "CMD", conflicts_with_all = ["local", "cluster"])]
    pub rsh: Option<String>,
    /// Have at most this many logins under way at once
    #[arg(long, value_name = "N", default_value_t = login::AT_ONCE, value_parser = clap::value_parser!(u16).range(1..))]
    pub logins: u16,
    /// Run the secmpi-agent that is installed at this path on the hosts [default: send this machine's agent to each
    /// host that lacks it]
    #[arg(long, value_name = "PATH", conflicts_with_all = ["local", "cluster"])]
    pub agent: Option<String>,
    /// Admit only nodes that meet this policy. Give a policy file, or one of the names confidential, simulated and
    /// unattested. The last asks for no proof, and suits hosts that you trust [default: confidential; simulated with
    /// --local; DIR/policy.toml with --cluster]
    #[arg(long, value_name = "POLICY")]
    pub policy: Option<PathBuf>,
    /// The hosts that an mpirun line needs. They count in place of a list or a hostfile.
    #[arg(skip)]
    pub named: Vec<Host>,
    /// The arguments for ssh that an mpirun line sets.
    #[arg(skip)]
    pub ssh_arguments: Option<String>,
    /// It is read once, so that all that a command decides rests on the same text.
    #[arg(skip)]
    cluster_file: OnceLock<ClusterFile>,
}

pub(crate) struct Nodes {
    pub targets: Vec<Target>,
    pub policy: Policy,
    /// Nobody said how many ranks a node takes: each gets one, or an even share of `-np`.
    pub spread: bool,
    pub provider: Provider,
}

impl Nodes {
    /// The nodes of an allocation that was submitted for the job `job`.
    pub fn submitted(job: JobId, array_index: Option<u32>, started: StartedAllocation, policy: Policy) -> Self {
        let StartedAllocation { targets, mut variables, vm_hosts } = started;
        // Which task a job is decides what it computes, so that is the owner's word and not the cluster's.
        variables.remove(ARRAY_INDEX);
        variables.extend(array_index.map(|index| (ARRAY_INDEX.to_owned(), index.to_string())));
        Self { targets, policy, spread: false, provider: Provider::Submitted { job, variables, vm_hosts } }
    }

    /// Some of these nodes, for a job of their own. They run for as long as `self` lives.
    pub fn subset(&self, targets: &[Target]) -> Self {
        Self { targets: targets.to_vec(), policy: self.policy.clone(), spread: self.spread, provider: Provider::Subset }
    }
}

impl NodeArgs {
    /// Reads the hosts and the policy, and starts local nodes.
    pub fn resolve(&self, capture: Option<&Path>) -> Result<Nodes> {
        let policy = self.load_policy()?;
        if let Some(count) = self.local {
            return start_local(count, policy, capture);
        }
        ensure!(capture.is_none(), "--capture needs --local; on real nodes, use tcpdump");
        let targets = match self.cluster_file()? {
            Some(file) => file.targets.clone(),
            None => self.targets()?,
        };
        ensure!(targets.len() <= MAX_NODES, "a job has at most {MAX_NODES} nodes, not {}", targets.len());
        let spread = self.host.is_some() && targets.iter().all(|target| target.slots.is_none());
        let provider = self.provider_of(&targets);
        tracing::debug!(?provider, nodes = targets.len(), "found the nodes");
        Ok(Nodes { targets, policy, spread, provider })
    }

    pub fn load_policy(&self) -> Result<Policy> {
        let clusters_own = self.cluster.as_ref().map(|directory| directory.join(ClusterDirectory::POLICY));
        let path = self.policy.clone().or(clusters_own.filter(|path| path.exists()));
        Ok(match path {
            Some(path) => Policy::load(&path)?,
            None if self.local.is_some() => Policy::builtin(Assurance::Simulated),
            None => Policy::builtin(Assurance::Confidential),
        })
    }

    fn provider_of(&self, targets: &[Target]) -> Provider {
        let is_allocation = targets.iter().all(|target| matches!(target.route, Route::Slurm { .. }));
        match &self.cluster {
            Some(path) if ClusterDirectory::at(path).is_supervised() => Provider::Supervised(path.clone()),
            Some(_) => Provider::Standing,
            None if is_allocation => Provider::Slurm,
            None => Provider::Ssh,
        }
    }

    /// The `cluster.toml` of `--cluster`, if that was given.
    fn cluster_file(&self) -> Result<Option<&ClusterFile>> {
        let Some(directory) = &self.cluster else { return Ok(None) };
        if let Some(file) = self.cluster_file.get() {
            return Ok(Some(file));
        }
        let file = cluster_file::read(directory)?;
        Ok(Some(self.cluster_file.get_or_init(|| file)))
    }

    /// Whether a job must bring its program along.
    pub fn lack_programs(&self) -> Result<bool> {
        Ok(self.cluster_file()?.is_some_and(|file| file.lacks_programs))
    }

    /// The hosts of the list or the hostfile.
    pub fn hosts(&self) -> Result<Vec<Host>> {
        Ok(match (&self.host, &self.hostfile) {
            (Some(list), _) => hosts::from_list(list)?,
            (_, Some(path)) => hosts::from_file(path)?,
            _ => Vec::new(),
        })
    }

    fn targets(&self) -> Result<Vec<Target>> {
        let mut hosts = if self.named.is_empty() { self.hosts()? } else { self.named.clone() };
        if let Some(workers) = kubeflow::hostfile().filter(|_| hosts.is_empty()) {
            hosts = hosts::from_file(&workers)?;
        }
        if hosts.is_empty() {
            hosts = hosts::from_slurm()?
                .context("no nodes were given: name the nodes with --local, --host, --hostfile or --cluster")?;
        }
        if kubeflow::is_launcher() && self.rsh.is_none() {
            kubeflow::await_names(&hosts)?;
        }
        // Many sites allow no ssh to their nodes.
        let allocation = if self.rsh.is_none() { hosts::slurm_parts().unwrap_or_default() } else { Default::default() };
        let (agent, may_send) = (self.agent.clone().map_or_else(installed_agent, Ok)?, self.agent.is_none());
        let rsh = RemoteShell::for_nodes(self.rsh.as_deref(), self.ssh_arguments.as_deref())?;
        let target = |host: Host| {
            let route = match (allocation.get(&host.host), &host.user) {
                (Some(&part), None) => Route::Slurm {
                    host: host.host.clone(),
                    agent: agent.clone(),
                    may_send,
                    part,
                    slurm_job: hosts::slurm_job(part),
                },
                _ => Route::Login { command: rsh.login_to(&host), agent: agent.clone(), may_send },
            };
            Target { name: host.host, route, slots: host.slots, max_slots: host.max_slots, addresses: Vec::new() }
        };
        Ok(hosts.into_iter().map(target).collect())
    }
}

fn installed_agent() -> Result<String> {
    install::find("bin/secmpi-agent")?.into_os_string().into_string().ok().context("secmpi's own path must be UTF-8")
}

fn start_local(count: usize, mut policy: Policy, capture: Option<&Path>) -> Result<Nodes> {
    let agent = installed_agent()?;
    let options = secmpi_local::Options { nodes: count, tpm: true, capture: capture.map(Path::to_owned) };
    let cluster = Cluster::start(&install::find("libexec/secmpi/secmpi-local")?, &options)?;
    policy.trust_simulated_root(cluster.ek_ca().context("the local nodes have no TPM")?)?;
    let target = |node: &secmpi_local::LocalNode| {
        let command = node.command("");
        let words = [command.get_program()].into_iter().chain(command.get_args()).filter(|word| !word.is_empty());
        let route =
            Route::Local { enter: words.map(|word| word.to_string_lossy().into()).collect(), agent: agent.clone() };
        Target { name: node.name().to_owned(), route, slots: None, max_slots: None, addresses: Vec::new() }
    };
    let targets = cluster.nodes().iter().map(target).collect();
    Ok(Nodes { targets, policy, spread: true, provider: Provider::Local(cluster) })
}
