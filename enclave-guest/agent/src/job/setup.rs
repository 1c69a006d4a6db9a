//! Builds a job's sandbox on this node, and puts into it what the job's processes need.

use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, getrlimit};
use secmpi_mesh::Router;
use secmpi_proto::plan::{Line, Plan};
use secmpi_proto::rank::Grant;
use secmpi_proto::stdio::Output;
use secmpi_sandbox::{Isolation, Limits, Sandbox, Spec, VOLUME, VOLUME_LINK, Volume};
use secmpi_shim::REAL_SUFFIX;

use super::member::{Member, Started};
use super::state::Job;
use super::{names, ways_out, workplace};
use crate::mpi::{AGENT, Mpi, PRELOADS};
use crate::runtime::prefix;
use crate::settings::Settings;

pub(super) async fn build(job: &Job, settings: &Settings) -> Result<(Member, Vec<String>)> {
    let admission = job.admission()?;
    let plan = admission.plan.clone();
    let roster = admission.roster.clone();
    let node = admission.node;
    let mut mpi = Mpi::new(&plan, &roster, node, settings, job.local.isolation != Isolation::Bare)?;
    let mpirun = &mpi.mpirun;
    let is_in_volume = plan.volume.is_some() && (mpirun.starts_with(VOLUME) || mpirun.starts_with(VOLUME_LINK));
    let comes_with_the_job = is_in_volume || mpirun.starts_with(&plan.private_directory);
    ensure!(
        mpirun.is_relative() || comes_with_the_job || mpirun.exists(),
        "there is no {}: every node needs MPI at the same path, which --mpirun can name",
        mpirun.display()
    );

    let outside = names::Outside::read().context("cannot list the node's interfaces")?;
    let (mut network, addresses) = names::lay_out(&mpi.names, &plan.nodes, node, &outside);
    ways_out::lay_out(&plan, &mut network).await?;
    let spec = Spec {
        user: settings.user.clone(),
        isolation: if plan.has_private_network {
            Isolation::Full
        } else {
            job.local.isolation.min(Isolation::NoNetwork)
        },
        directory: plan.private_directory.clone(),
        backing: settings.runtime_dir.clone(),
        shares: workplace::shares(&plan),
        automounts: likely_paths(&plan, &mpi),
        network: plan.has_private_network.then_some(network),
        limits: Limits { core: plan.origin.core_limit, stack: plan.origin.stack_limit },
        workplace: workplace::describe(&plan, &mpi),
        volume: plan.volume.map(|volume| Volume { is_writable: volume.is_writable }),
    };
    let (sandbox, devices) = Sandbox::start(spec).await?;
    job.local.volume.device.set(devices.fuse);
    let prepare = async {
        let route = |queues| Router::new(queues, addresses.clone(), roster.job, plan.suite);
        let router = devices.tun.map(route).transpose().context("cannot start the private network")?;
        let mut warnings = Vec::from_iter(warn_of_stack_limit(&plan));
        let directory = workplace::working_directory(&sandbox, &plan, &mut warnings).await?;
        workplace::set_temporary_directories(&sandbox, &plan, &mut mpi, &mut warnings).await;
        warnings.extend(warn_of_missing_programs(&plan, &directory));
        anyhow::Ok((router, directory, warnings))
    };
    let (router, directory, warnings) = match prepare.await {
        Ok(prepared) => prepared,
        Err(error) => {
            sandbox.destroy().await;
            return Err(error);
        }
    };
    if directory.starts_with(&plan.private_directory) && plan.nodes.len() > 1 {
        mpi.keep_files_apart();
    }
    let grant = Arc::new(Grant {
        roster,
        node,
        suite: plan.suite,
        addresses: plan.nodes.iter().map(|node| node.addresses.clone()).collect(),
        ports: plan.ports.or(settings.ports).map(|ports| (ports.first, ports.last)),
        patience: plan.times.patience,
        has_private_network: plan.has_private_network,
        has_fabric: plan.fabric.is_some(),
    });
    Ok((Member { plan, grant, user: settings.user.clone(), mpi, sandbox, addresses, router, directory }, warnings))
}

/// It is no error, since mpirun may place no rank of that program on this node.
fn warn_of_missing_programs(plan: &Plan, directory: &Path) -> Vec<String> {
    let missing = plan.line.unstaged_programs.iter().filter(|program| !directory.join(program).exists());
    missing
        .map(|program| format!("there is no {0} on this node: send it with `--stage-in {0}`", program.display()))
        .collect()
}

/// A program that has less stack than its owner asked for may crash without saying why.
fn warn_of_stack_limit(plan: &Plan) -> Option<String> {
    let hard_limit = getrlimit(Resource::Stack).maximum?;
    (plan.origin.stack_limit? > hard_limit).then(|| {
        let kibibytes = hard_limit / 1024;
        format!(
            "`ulimit -s` is {kibibytes} on this node, which is its hard limit and is less than yours; an \
             administrator can raise it"
        )
    })
}

fn likely_paths(plan: &Plan, mpi: &Mpi) -> Vec<PathBuf> {
    let lists = ["HOME", "PATH", "LD_LIBRARY_PATH", "PYTHONPATH"].map(|name| mpi.environment.get(OsStr::new(name)));
    lists.into_iter().flatten().flat_map(std::env::split_paths).chain(plan.directory.clone()).collect()
}

pub(super) async fn furnish(member: &Member) -> Result<()> {
    let agent = std::env::current_exe()?;
    let libraries = prefix()?.join("lib/secmpi");
    // Copies, since a container may not see the installation, and its path may hold spaces or colons.
    for (name, shim) in PRELOADS.into_iter().zip([secmpi_shim::GUARD, secmpi_shim::SECTCP]) {
        let path = libraries.join(name);
        let missing = || format!("cannot read {}: run `make`, or install secmpi again", path.display());
        member.sandbox.copy(&format!("{name}{REAL_SUFFIX}"), File::open(&path).with_context(missing)?).await?;
        member.sandbox.write(name, shim, 0o755).await?;
    }
    for (name, contents, mode) in &member.mpi.files {
        member.sandbox.write(name, contents.as_bytes(), *mode).await?;
    }
    for (index, contents) in member.plan.line.files.iter().enumerate() {
        member.sandbox.write(&Line::file_name(index), contents.as_bytes(), 0o600).await?;
    }
    member.sandbox.link("user-namespace", member.sandbox.user_namespace().await?.as_ref()).await?;
    member.sandbox.link(AGENT, &agent).await
}

/// A shim passes over a library that it cannot load, and every rank would then be slow, or fail obscurely.
pub(super) async fn check_preloads(member: &Member) -> Result<()> {
    let preloads = PRELOADS.map(|name| member.plan.private_directory.join(format!("{name}{REAL_SUFFIX}")).into());
    let started = member.start_helper(["loaded".into()].into_iter().chain(preloads).collect()).await;
    let Started { process, mut outputs, .. } = started.context("install secmpi where the job's user can read it")?;
    let mut complaint = Vec::new();
    while let Some(Output::Stdout(text) | Output::Stderr(text)) = outputs.next().await {
        complaint.extend(text.0);
    }
    ensure!(process.wait().await == 0, "{}", String::from_utf8_lossy(&complaint).trim());
    Ok(())
}
