//! Admitting a job's nodes: each is claimed and attested, and only then told anything about the job.

use std::path::PathBuf;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use secmpi_attest::{Record, Verifier};
use secmpi_proto::control::{Facts, Plan, Request};
use secmpi_wire::{Assurance, JobId};
use tokio::task::spawn_blocking;

use super::state::{self, State};
use super::{Job, Options, all_nodes, by_message, plan};
use crate::console::{counted, note};
use crate::nodes::{Link, Links, Nodes, Purpose, Target};
use crate::receipt::Admission;

/// Three pipes, a handle and a staged file for each login. The limit is raised only if need be, since local nodes inherit it.
pub(super) fn allow_descriptors_for(nodes: usize) {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < 5 * nodes as u64 + 32) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    }
}

pub(super) async fn enrol(
    options: &Options,
    nodes: &Nodes,
    links: &Links,
    stage_out: Vec<PathBuf>,
) -> Result<(Job, Verifier)> {
    let id = JobId::random();
    let (policy, owner) = (nodes.policy.clone(), links.owner.clone());
    let verifier = match options.attest.clone() {
        Some(service) => spawn_blocking(move || Verifier::remote(&service, policy, owner, id)).await??,
        None => Verifier::embedded(policy, owner, id)?,
    };
    let purpose = Purpose::NewJob { ports: options.ports, detach: options.detach };
    let admit = async |(index, target): (usize, &Target)| -> Result<(Link, (Facts, Record))> {
        let link = links.open(&target.name, &target.route, purpose).await?;
        let (facts, _) = link.connection.call(&Request::Claim { job: id, first: index == 0 }).await?;
        let record = link.attest(&verifier, &target.name, id, target.route.start()).await?;
        Ok((link, (facts, record)))
    };
    let names: Vec<String> = nodes.targets.iter().map(|target| target.name.clone()).collect();
    let admitted =
        all_nodes(names.iter().map(String::as_str), join_all(nodes.targets.iter().enumerate().map(admit)).await)?;
    let (connected, (facts, records)): (Vec<_>, (Vec<_>, Vec<_>)) = admitted.into_iter().unzip();

    let signing = verifier.clone();
    let roster = spawn_blocking(move || signing.roster(&names)).await??;
    let admission = Admission::new(&verifier.policy(), roster, verifier.signer(), records, options.suite)?;
    note(format_args!(
        "admitted {} at level {}{}",
        counted(facts.len(), "node"),
        admission.level,
        caveat(admission.level)
    ));

    let plan = plan::make(options, nodes, &facts, &admission)?;
    let node = |((target, link), facts): ((&Target, &Link), Facts)| state::Node {
        name: target.name.clone(),
        route: target.route.clone(),
        key: link.key,
        directory: facts.directory,
        is_detached: false,
    };
    let state = State {
        version: state::VERSION,
        admission,
        nodes: nodes.targets.iter().zip(&connected).zip(facts).map(node).collect(),
        is_mpirun: false,

        staged_in: Vec::new(),
        staged_out: Vec::new(),
        stage_out,
        results: std::env::current_dir().context("the working directory is gone")?,
        receipt: options.receipt.as_deref().map(std::path::absolute).transpose()?,
        outcome: None,
    };
    let job = Job { state, links: connected.into_iter().map(Ok).collect() };
    join(&job, plan).await?;
    Ok((job, verifier))
}

fn caveat(level: Assurance) -> &'static str {
    match level {
        Assurance::Confidential => "",
        Assurance::Measured => "; this is not confidential: the provider can read the nodes' memory",
        Assurance::Simulated => "; this is not confidential: the TPMs are software, and only the network is shut out",
        Assurance::Unattested => {
            "; this is not confidential: the nodes proved nothing, and only the network is shut out"
        }
    }
}

/// The first node gets the roster first, since it admits the others by it.
async fn join(job: &Job, plan: Plan) -> Result<()> {
    let request = Request::Join(Box::new(plan));
    let names = || job.state.nodes.iter().map(|node| node.name.as_str());
    let mut warnings: Vec<Vec<String>> = vec![job.call_first(&request).await?.0];
    let others = join_all((1..job.links.len()).map(async |node| Ok(job.call(node, &request).await?.0))).await;
    warnings.extend(all_nodes(names().skip(1), others)?);
    let each =
        names().zip(warnings).flat_map(|(name, warnings)| warnings.into_iter().map(move |warning| (name, warning)));
    by_message(each).iter().for_each(|line| note(format_args!("warning: {line}")));
    Ok(())
}
