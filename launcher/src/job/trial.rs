//! Short jobs whose output is collected instead of shown, for `secmpi doctor`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use secmpi_channel::receive;
use secmpi_proto::control::{Output, PortRange, Program, Request, Status};
use secmpi_wire::{Assurance, Suite};
use tokio::io::AsyncWriteExt;

use super::signals::Signals;
use super::{Options, block_on, enrol, staging};
use crate::nodes::{Links, NodeArgs, Nodes, Target};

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
    pub succeeded: bool,
    pub output: String,
    /// The faults that ranks reported, or else the command's standard error.
    pub complaints: String,
}

impl Trials {
    /// Every job will have `file` in its working directory.
    pub fn new(nodes: NodeArgs, mpirun: Option<PathBuf>, ports: Option<PortRange>, file: &Path) -> Result<Self> {
        let (stage_in, stage_out, suite) = (vec![file.to_owned()], Vec::new(), Suite::default());
        let options = Options {
            receipt: None,
            mpirun,
            suite,
            ports,
            stage_in,
            stage_out,
            detach: false,
            attest: None,
            capture: None,
            nodes,
        };
        let nodes = options.nodes.resolve(None)?;
        enrol::allow_descriptors_for(nodes.targets.len());
        Ok(Self { options, nodes })
    }

    pub fn targets(&self) -> &[Target] {
        &self.nodes.targets
    }

    /// Runs a shell command on the first of `targets`. An error means that no job could be made of them.
    pub fn run(&self, targets: &[Target], command: &str) -> Result<Trial> {
        let nodes = Nodes { targets: targets.to_vec(), policy: self.nodes.policy.clone(), spread: true, local: None };
        let links = Links::new(secmpi_attest::owner_key()?);
        block_on(async {
            let mut signals = Signals::new()?;
            let trial = tokio::select! {
                trial = self.live(&nodes, &links, command) => Ok(trial),
                code = signals.interruption() => Err(code),
            };
            links.end().await;
            trial.unwrap_or_else(|code| std::process::exit(code.into()))
        })
    }

    async fn live(&self, nodes: &Nodes, links: &Links, command: &str) -> Result<Trial> {
        let (job, _) = enrol::enrol(&self.options, nodes, links, Vec::new()).await?;
        staging::stage_in(&job, &staging::Paths::check(&self.options.stage_in, &[])?.inputs).await?;
        let request = Request::Run { program: Program::Shell(Some(command.into())), terminal: None };
        let ((), mut stream) = job.call_first(&request).await?;
        stream.shutdown().await.context("the first node left")?;

        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let collect = async {
            while stdout.len() + stderr.len() < MAX_OUTPUT {
                match receive(&mut stream).await.ok()? {
                    Output::Stdout(data) => stdout.extend(data.0),
                    Output::Stderr(data) => stderr.extend(data.0),
                    Output::Exit(code) => return Some(code),
                }
            }
            None
        };
        let code = tokio::time::timeout(TIME_LIMIT, collect).await.ok().flatten();
        let statuses = job.call_all::<Status>(&Request::Finish).await.into_iter().flatten();
        let faults: Vec<String> = statuses.flat_map(|status| status.faults.into_iter().chain(status.failure)).collect();
        Ok(Trial {
            level: job.state.admission.level,
            succeeded: code == Some(0) && faults.is_empty(),
            output: String::from_utf8_lossy(&stdout).into(),
            complaints: if faults.is_empty() { String::from_utf8_lossy(&stderr).into() } else { faults.join("\n") },
        })
    }
}
