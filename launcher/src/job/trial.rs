//! Short jobs whose output is collected instead of shown, for `secmpi doctor`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use secmpi_proto::control::{Finish, Follow, Program, Run, SendInput};
use secmpi_proto::frame::{receive, send};
use secmpi_proto::plan::{PortRange, Times};
use secmpi_proto::stdio::{Input, LogEntry};
use secmpi_stage::Paths;
use secmpi_wire::Assurance;

use super::enrol::{self, Admitted};
use super::fabric;
use super::options::Options;
use super::signals::Signals;
use crate::console::block_on;
use crate::nodes::{Links, NodeArgs, Nodes, Target};

/// A firewall looks like an outage, and should be named rather than waited out.
const PATIENCE: u32 = 20;
/// Longer than every limit within a job, so that their more precise messages come first.
const TIME_LIMIT: Duration = Duration::from_secs(90);
const MAX_OUTPUT: usize = 4 << 20;

/// Nodes on which to try commands, each in a job of its own.
pub(crate) struct Trials {
    options: Options,
    nodes: Nodes,
}

pub(crate) struct Trial {
    pub level: Assurance,
    /// Why there is no private network.
    pub obstacles: Vec<String>,
    /// Which providers of libfabric each node has.
    pub fabrics: Vec<String>,
    pub succeeded: bool,
    pub output: String,
    /// The faults that ranks reported, or else the command's standard error.
    pub complaints: String,
    /// What sectcp itself said. It names the cause and the fix.
    pub diagnoses: Vec<String>,
}

impl Trials {
    /// Every job will have `file` in its private working directory.
    pub fn new(nodes: NodeArgs, mpirun: Option<PathBuf>, ports: Option<PortRange>, file: &Path) -> Result<Self> {
        let (stage_in, stage_out) = (vec![file.to_owned()], Vec::new());
        let options = Options {
            receipt: None,
            mpirun,
            suite: None,
            ports,
            fabric: None,
            volume: None,
            in_volume: Default::default(),
            read_only: false,
            snapshot_every: 0,
            stage_in,
            stage_out,
            allow: Vec::new(),
            share: Vec::new(),
            exported: Vec::new(),
            patience: PATIENCE,
            grace: Times::DEFAULT.grace,
            // A trial has no record, so nobody could come for it.
            keep: 0,
            detach: false,
            attest: None,
            capture: None,
            nodes,
            slurm: Default::default(),
        };
        let nodes = options.nodes.resolve(None)?;
        Ok(Self { options, nodes })
    }

    pub fn targets(&self) -> &[Target] {
        &self.nodes.targets
    }

    /// Runs a shell command on the first of `targets`, in this directory or a private one. An error means that no job
    /// could be made of them.
    pub fn run(&self, targets: &[Target], command: &str, directory: Option<&Path>) -> Result<Trial> {
        let nodes = self.nodes.subset(targets);
        let links = enrol::links(secmpi_config::owner_key()?, &self.options, &nodes)?;
        block_on(async {
            let mut signals = Signals::new()?;
            let trial = tokio::select! {
                trial = self.live(&nodes, &links, command, directory) => Ok(trial),
                code = signals.interruption() => Err(code),
            };
            links.erase_claims().await;
            links.leave().await;
            links.end_logins().await;
            trial.unwrap_or_else(|code| std::process::exit(code.into()))
        })
    }

    async fn live(&self, nodes: &Nodes, links: &Links, command: &str, directory: Option<&Path>) -> Result<Trial> {
        let Admitted { job, mut plan, obstacles, .. } = enrol::admit(&self.options, nodes, links, false).await?;
        plan.directory = directory.map(Path::to_owned);
        let fabrics = fabric::describe(&job).await;
        enrol::join(&job, &plan).await?;
        secmpi_stage::stage_in(&job, &Paths::check(&self.options.stage_in, &[])?.inputs).await?;
        let program = Program::Shell(Some(command.into()));
        job.call(0, Run { program, terminal: None, is_detached: false }).await?;
        send(&mut job.open(0, SendInput).await?, &Input::End).await?;
        let mut stream = job.open(0, Follow::All).await?;
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        let collect = async {
            while stdout.len() + stderr.len() < MAX_OUTPUT {
                match receive(&mut stream).await? {
                    LogEntry::Stdout(data) => stdout.extend(data.0),
                    LogEntry::Stderr(data) => stderr.extend(data.0),
                    LogEntry::Skipped(_) => continue,
                    LogEntry::End => return Ok(true),
                }
                send(&mut stream, &()).await?;
            }
            std::io::Result::Ok(false)
        };
        let has_ended = matches!(tokio::time::timeout(TIME_LIMIT, collect).await, Ok(Ok(true)));
        let reports = job.call_all(|| Finish { failure: None, gone: Vec::new() }).await;
        let code = reports[0].as_ref().ok().and_then(|first| first.exit).filter(|_| has_ended);
        let statuses = reports.into_iter().flatten();
        let faults: Vec<String> = statuses.flat_map(|status| status.faults.into_iter().chain(status.failure)).collect();
        let stderr = String::from_utf8_lossy(&stderr);
        let diagnoses = BTreeSet::from_iter(stderr.lines().filter_map(|line| line.strip_prefix("sectcp: ")));
        Ok(Trial {
            diagnoses: diagnoses.into_iter().map(String::from).collect(),
            level: job.record.admission.level,
            obstacles,
            fabrics,
            succeeded: code == Some(0) && faults.is_empty(),
            output: String::from_utf8_lossy(&stdout).into(),
            complaints: if faults.is_empty() { stderr.into() } else { faults.join("\n") },
        })
    }
}
