//! Where a job works on this node, and where its temporary files go.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use secmpi_proto::plan::Plan;
use secmpi_sandbox::{Sandbox, VOLUME, Workplace};

use crate::mpi::Mpi;

const TEMPORARY_DIRECTORIES: [&str; 2] = ["/tmp", "/var/tmp"];

pub(super) fn describe(plan: &Plan, mpi: &Mpi) -> Workplace {
    Workplace {
        in_place: plan.directory.clone().filter(|_| plan.volume.is_none()),
        scratch: TEMPORARY_DIRECTORIES.into_iter().map(PathBuf::from).chain(cache_directory(mpi)).collect(),
        lasting: variable(mpi, "HOME").into_iter().chain(plan.origin.directory.clone()).collect(),
        temporary: owners_temporary_directory(plan).map(Path::to_owned),
    }
}

/// The owner's shares, but for those that are only on the owner's machine.
pub(super) fn shares(plan: &Plan) -> Vec<PathBuf> {
    let is_only_the_owners = |share: &PathBuf| plan.origin.shares.contains(share) && !share.exists();
    plan.ways_out.shared.iter().filter(|share| !is_only_the_owners(share)).cloned().collect()
}

fn variable(mpi: &Mpi, name: &str) -> Option<PathBuf> {
    mpi.environment.get(OsStr::new(name)).map(PathBuf::from).filter(|path| path.is_absolute())
}

fn cache_directory(mpi: &Mpi) -> Option<PathBuf> {
    variable(mpi, "XDG_CACHE_HOME").or_else(|| Some(variable(mpi, "HOME")?.join(".cache")))
}

fn owners_temporary_directory(plan: &Plan) -> Option<&Path> {
    let (_, value) = plan.environment.iter().rfind(|(name, _)| name == "TMPDIR")?;
    Some(Path::new(value)).filter(|_| !value.is_empty())
}

/// Adds a warning if it is not the one that was wanted.
pub(super) async fn working_directory(sandbox: &Sandbox, plan: &Plan, warnings: &mut Vec<String>) -> Result<PathBuf> {
    if plan.volume.is_some() {
        return Ok(VOLUME.into());
    }
    let private = plan.private_directory.join("work");
    let Some(wanted) = &plan.directory else { return Ok(private) };
    let place = sandbox.inspect(wanted).await?;
    let shown = wanted.display();
    if sandbox.leaves_nothing() {
        if let Some(kind) = &plan.origin.closed_file_system {
            bail!(
                "cannot enter {shown}, so the job's files would come back to it, on a network file system ({kind}) \
                 that would carry them in clear: start from a local directory, or accept that with --share {shown}"
            );
        }
        warnings.push(format!(
            "cannot enter {shown}, so the job runs in a private directory, whose files come back to you when it ends"
        ));
        return Ok(private);
    }
    ensure!(place.is_enterable, "the job cannot enter {shown}: start from another directory");
    if let Some(kind) = place.network.filter(|_| !place.is_shared) {
        bail!(
            "the working directory {shown} is on a network file system ({kind}), which would carry what the job writes \
             in clear: start from a local directory, with --stage-in if the nodes lack it, or accept that with \
             --share {shown}"
        );
    }
    Ok(wanted.clone())
}

/// Gives the job the owner's `TMPDIR` and the user's cache directory where it can write to them, and its own otherwise.
pub(super) async fn set_temporary_directories(
    sandbox: &Sandbox,
    plan: &Plan,
    mpi: &mut Mpi,
    warnings: &mut Vec<String>,
) {
    let own = plan.private_directory.join("tmp");
    let mut temporary = own.as_path();
    if let Some(wanted) = owners_temporary_directory(plan) {
        match why_unusable(sandbox, wanted).await {
            None => temporary = wanted,
            Some(why) => warnings.push(format!("the job has its own TMPDIR, since {} {why}", wanted.display())),
        }
    }
    mpi.environment.insert("TMPDIR".into(), temporary.into());

    if let Some(cache) = cache_directory(mpi).filter(|_| sandbox.leaves_nothing())
        && why_unusable(sandbox, &cache).await.is_some()
    {
        mpi.environment.insert("XDG_CACHE_HOME".into(), own.into());
    }
}

/// Why the job cannot make files in a directory, if it cannot.
async fn why_unusable(sandbox: &Sandbox, directory: &Path) -> Option<String> {
    // Each process finds a relative one from its own working directory.
    if directory.is_relative() {
        return None;
    }
    let place = match sandbox.inspect(directory).await {
        Ok(place) => place,
        Err(error) => return Some(format!("is out of reach: {error}")),
    };
    let is_closed = !place.is_shared && (sandbox.leaves_nothing() || place.network.is_some());
    if !place.is_enterable {
        Some("does not exist on the node, or cannot be entered".into())
    } else if place.is_writable {
        None
    } else if is_closed {
        Some(format!("is read-only in this job; to write there in clear, add --share {}", directory.display()))
    } else {
        Some("is not writable".into())
    }
}
