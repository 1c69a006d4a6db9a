//! Admitting a job's nodes: each is claimed and attested, and only then told anything about the job.

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use secmpi_attest::{Mandate, Start, Verifier};
use secmpi_proto::distribution::JoinByDigest;
use secmpi_proto::plan::{Attestation, Facts, Plan};
use secmpi_proto::text::counted;
use secmpi_wire::{Assurance, SigningKey, Suite};
use tokio::task::spawn_blocking;

use super::options::Options;
use super::reach::{Job, all_nodes};
use super::record::{self, Record};
use super::{attesting, distribution, fabric, plan};
use crate::console::{by_message, note};
use crate::nodes::{Link, Links, Nodes, Target};
use crate::receipt::Admission;

pub(crate) const WITHOUT_NETWORK: &str = "without network namespaces there is no private network: Open MPI runs over sectcp, and every other Internet socket is refused";

/// Three pipes, a handle and a staged file for each login. The limit is raised only if need be, since local nodes inherit it.
pub(super) fn allow_descriptors_for(nodes: usize) {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < 5 * nodes as u64 + 32) {
        allow_all_descriptors();
    }
}

pub(super) fn allow_all_descriptors() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// The links for a new job.
pub(super) fn links(owner: SigningKey, options: &Options, nodes: &Nodes) -> Result<Links> {
    allow_descriptors_for(nodes.targets.len());
    let mut links = Links::new(owner);
    (links.patience, links.allowed) = (options.patience, plan::allowed(options));
    links.limit_logins(options.nodes.logins);
    links.share_agent();
    links.lifeline = nodes.provider.lifeline()?;
    links.consult_supervisors(nodes.provider.supervised_by()?.as_deref());
    Ok(links)
}

pub(super) struct Admitted {
    pub job: Job,
    pub plan: Plan,
    pub verifier: Verifier,
    /// Why there is no private network, with the nodes that it is about.
    pub obstacles: Vec<String>,
}

pub(super) async fn admit(options: &Options, nodes: &Nodes, links: &Links, is_mpirun: bool) -> Result<Admitted> {
    let id = nodes.provider.new_job_id();
    let verifier = attesting::verifier(options.attest.clone(), nodes.policy.clone(), links.owner.clone(), id).await?;
    let admit = async |(index, target): (usize, &Target)| -> Result<(Link, (Facts, secmpi_attest::Record))> {
        // The others can do without an open port.
        let ports = options.ports.filter(|_| index == 0);
        let (link, mut facts) = links.claim(&target.name, &target.route, ports, id).await?;
        plan::add_addresses(&mut facts, links.outside_addresses(&target.name, &target.route).await);
        let record = link.attest(&verifier, &target.name, id, target.route.start()).await?;
        Ok((link, (facts, record)))
    };
    let admit = async |(index, target): (usize, &Target)| {
        let admitted = admit((index, target)).await;
        links.settle(&target.name, id, admitted.as_ref().ok().map(|(_, (facts, _))| facts));
        admitted
    };
    let names = || nodes.targets.iter().map(|target| target.name.as_str());
    let admitted = all_nodes(names(), join_all(nodes.targets.iter().enumerate().map(admit)).await)?;
    let (connected, (facts, records)): (Vec<Link>, (Vec<Facts>, Vec<_>)) = admitted.into_iter().unzip();

    let (signing, signed) = (verifier.clone(), Vec::from_iter(names().map(String::from)));
    let roster = spawn_blocking(move || signing.roster(&signed)).await??;
    let suite = options.suite.unwrap_or_else(|| Suite::fastest_for_all(facts.iter().map(|facts| facts.fastest_suite)));
    let mut admission = Admission::new(&verifier.policy(), roster, verifier.signer(), records, suite)?;
    let level = admission.level;
    note(format_args!("admitted {} at level {level}{}", counted(facts.len(), "node"), caveat(level)));

    let mut plan = plan::make(options, nodes, &facts, &admission, is_mpirun)?;
    let mandate = |(target, link): (&Target, &Link)| {
        (Mandate::new(&links.owner, id, &link.key).signature, target.route.start() == Start::AtBoot)
    };
    plan.attestation = options.attest.clone().map(|service| Attestation {
        service,
        policy: nodes.policy.to_toml(),
        interval: verifier.interval().as_secs(),
        nodes: nodes.targets.iter().zip(&connected).map(mandate).collect(),
    });
    let obstacles = by_message(names().zip(&facts).filter_map(|(name, facts)| Some((name, facts.obstacle.clone()?))));
    obstacles.iter().for_each(|line| note(format_args!("warning: {line}")));
    if !plan.has_private_network {
        ensure!(options.allow.is_empty(), "--allow needs network namespaces on every node: see `secmpi doctor`");
        note(format_args!("warning: {WITHOUT_NETWORK}"));
    }
    admission.isolation = if plan.has_private_network { "private network" } else { "no network" }.into();
    admission.allowed = plan.ways_out.allowed.iter().map(ToString::to_string).collect();
    admission.shared = plan.ways_out.shared.iter().map(|path| path.display().to_string()).collect();

    let node = |(target, link): (&Target, &Link)| record::RecordedNode {
        name: target.name.clone(),
        route: target.route.clone(),
        key: link.key,
        addresses: link.announced.clone(),
        distrusted: None,
    };
    let record = Record {
        supervised_by: nodes.provider.supervised_by()?,
        version: record::VERSION,
        admission,
        nodes: nodes.targets.iter().zip(&connected).map(node).collect(),
        is_mpirun,
        is_query: false,
        has_terminal: false,
        reads_terminal: false,
        service: options.attest.clone(),
        own_policy: plan.attestation.as_ref().map(|attestation| attestation.policy.clone()),
        times: plan.times,
        volume: None,
        staged_in: Vec::new(),
        staged_out: Vec::new(),
        stage_out: Vec::new(),
        results: std::env::current_dir().context("the working directory is gone: change to one that exists")?,
        receipt: options.receipt.as_deref().map(std::path::absolute).transpose()?,
        outcome: None,
        was_abandoned: false,
        sealed_store: None,
    };
    let mut job = Job::new(record, links.owner.clone(), connected.into_iter().map(Ok).collect());
    if let Some(wanted) = &options.fabric {
        fabric::open(&mut job, &mut plan, wanted).await?;
    }
    Ok(Admitted { job, plan, verifier, obstacles })
}

fn caveat(level: Assurance) -> &'static str {
    match level {
        Assurance::Confidential => "; the job is hidden from the network and from the nodes' hosts",
        Assurance::Measured => {
            "; this is not confidential: the job is hidden from the network, but the provider can read the nodes' memory"
        }
        Assurance::Simulated => {
            "; this is not confidential: the job is hidden from the network, but the TPMs are software, so whoever runs a node can read it"
        }
        Assurance::Unattested => {
            "; this is not confidential: the job is hidden from the network, but the nodes proved nothing, so whoever runs one can read it"
        }
    }
}

/// The first node gets the roster first, since it admits the others by it.
pub(super) async fn join(job: &Job, plan: &Plan) -> Result<()> {
    let digest = JoinByDigest::digest_of(plan);
    let join = async |node| Ok(distribution::join(job, node, plan, digest).await?.0);
    let names = || job.nodes().map(|node| job.name(node));
    let mut warnings = all_nodes(names(), vec![join(0).await])?;
    warnings.extend(all_nodes(names().skip(1), join_all(job.nodes().skip(1).map(join)).await)?);
    let each =
        names().zip(warnings).flat_map(|(name, warnings)| warnings.into_iter().map(move |warning| (name, warning)));
    by_message(each).iter().for_each(|line| note(format_args!("warning: {line}")));
    Ok(())
}
