//! Arm clusters: Kitten VMs under Hafnium, emulated on this host.
//!
//! A VM's program is part of what is measured, so every job boots the nodes anew, and powers them off at its end.

pub(crate) mod cc;
mod cluster;
mod job;
mod port;
mod run;

use std::path::{Path, PathBuf};

use crate::console;
use anyhow::{Context, Result};
use secmpi_kitten::Assignment;

pub(crate) use cluster::Cluster;
pub(crate) use run::{RunOptions, run};

/// Where `make arm` puts what it builds.
const FILES: &str = "lib/secmpi/arm";
const NOT_BUILT: &str = "this installation has no Arm support; `make arm` builds it";

/// The part of `secmpi vm up` that only `--platform hafnium` reads.
#[derive(clap::Args)]
#[command(next_help_heading = "With --platform hafnium")]
pub(crate) struct UpOptions {
    /// Your Hafnium binary
    #[arg(long, value_name = "FILE", env = "HAFNIUM_IMAGE")]
    hafnium: Option<PathBuf>,
    /// Your Kitten binary, with secmpi's drivers
    #[arg(long, value_name = "FILE", env = "KITTEN_IMAGE")]
    kitten: Option<PathBuf>,
    /// The VMs of each node, in TOML [default: one, as --vcpus and --memory say]
    #[arg(long, value_name = "FILE")]
    pub(crate) description: Option<PathBuf>,
}

/// Makes a cluster, and keeps it if its nodes boot, are admitted and pass the self-test.
pub(crate) fn up(directory: &Path, options: &UpOptions, nodes: u8, cores: u8, memory_mib: u32) -> Result<()> {
    let hafnium = options.hafnium.as_deref().context("give your Hafnium binary with --hafnium or HAFNIUM_IMAGE")?;
    let kitten = options.kitten.as_deref().context("give your Kitten binary with --kitten or KITTEN_IMAGE")?;
    let description = match &options.description {
        Some(path) => String::from_utf8_lossy(&cluster::read(path)?).into_owned(),
        None => secmpi_hafnium::Node::with_one_vm(cores, memory_mib),
    };
    let cluster = Cluster::create(directory, hafnium, kitten, &description, nodes)?;
    if let Err(error) = self_test(&cluster) {
        cluster.remove()?;
        return Err(error);
    }
    console::note(format_args!(
        "each `secmpi run --cluster {}` boots the nodes anew, with its program",
        directory.display()
    ));
    Ok(())
}

fn self_test(cluster: &Cluster) -> Result<()> {
    let program = installed("kitten-self-test")?;
    let request = job::Request { program, ranks: None, assignment: Assignment::default(), policy: None };
    Ok(job::run(cluster, request)?.result?)
}

/// A file that `make arm` builds.
fn installed(name: &str) -> Result<Vec<u8>> {
    let path = crate::install::prefix()?.join(FILES).join(name);
    cluster::read(&path).context(NOT_BUILT)
}
