//! The options that `secmpi run` and `secmpi shell` share.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::value_parser;
use secmpi_proto::plan::{PortRange, Service, Times};
use secmpi_store::Location;
use secmpi_wire::Suite;

use super::shares;
use super::submission::options::SlurmArgs;
use crate::nodes::NodeArgs;
use crate::volume::JobOptions;

/// A week, which is well within what the kernel's TCP can be told to wait.
const MAX_PATIENCE: i64 = 7 * 24 * 60 * 60;

#[derive(clap::Args, Clone)]
pub(super) struct Options {
    /// Write a receipt to this file. It is a signed record, in JSON, of the job's nodes, files and exit status
    #[arg(long, value_name = "FILE")]
    pub receipt: Option<PathBuf>,
    /// Use this mpirun, or MPICH's mpiexec. It must be at the same path on every node, or among the staged files, or in
    /// the volume [default: the one in PATH]
    #[arg(long, value_name = "PATH")]
    pub mpirun: Option<PathBuf>,
    /// Encrypt the job's traffic with this cipher: aegis-128x2, aegis-128x4, aes-256-gcm or chacha20-poly1305 [default:
    /// aegis-128x4 if every node has AVX-512 and VAES, and otherwise aegis-128x2]
    #[arg(long, value_name = "NAME")]
    pub suite: Option<Suite>,
    /// Let ranks listen only on this range of TCP ports, such as the range that a firewall leaves open
    #[arg(long, value_name = "FIRST-LAST")]
    pub ports: Option<PortRange>,
    /// Carry the ranks' encrypted messages over this provider of libfabric, such as verbs. With `auto`, secmpi picks a
    /// provider whose adapter every node has [default: over TCP]
    #[arg(long, value_name = "PROVIDER")]
    pub fabric: Option<String>,
    /// Start the job in this volume, an encrypted directory that all nodes share. STORE is a directory,
    /// s3://BUCKET/PREFIX or ssh://HOST/PATH; see `secmpi volume`
    #[arg(long, value_name = "STORE")]
    pub volume: Option<Location>,
    /// Only read the volume, so that other jobs can use it at the same time
    #[arg(long, requires = "volume", conflicts_with = "stage_in")]
    pub read_only: bool,
    #[command(flatten)]
    pub in_volume: JobOptions,
    /// Take a snapshot of the volume this often, as well as at the job's end
    #[arg(long, value_name = "SECONDS", requires = "volume", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    pub snapshot_every: u32,
    /// Copy this file or directory to a private working directory on every node, or into the volume. Repeat it for more
    #[arg(long, value_name = "PATH")]
    pub stage_in: Vec<PathBuf>,
    /// Copy back the files that match this path or pattern when the program ends. Repeat it for more [default: all new
    /// or changed files of a private directory, and none of a volume]
    #[arg(long, value_name = "PATH")]
    pub stage_out: Vec<PathBuf>,
    /// Let the job connect to this TCP service outside the job. secmpi does not encrypt that traffic. Repeat it for
    /// more
    #[arg(long, value_name = "HOST:PORT")]
    pub allow: Vec<Service>,
    /// Let the job write below this path, which would otherwise be read-only. secmpi does not encrypt those files.
    /// Repeat it for more
    #[arg(long, value_name = "PATH")]
    pub share: Vec<PathBuf>,
    /// Send this environment variable to the nodes, even if it looks like a credential. Repeat it for more
    #[arg(short = 'x', value_name = "NAME")]
    pub exported: Vec<String>,
    /// Wait this long for a node that has stopped answering, or for another job to release the volume
    #[arg(long, value_name = "SECONDS", default_value_t = Times::DEFAULT.patience, value_parser = value_parser!(u32).range(1..=MAX_PATIENCE))]
    pub patience: u32,
    /// After SIGTERM or `secmpi stop`, give the program this long to end before it is killed
    #[arg(long, value_name = "SECONDS", default_value_t = Times::DEFAULT.grace)]
    pub grace: u32,
    /// Have the nodes keep the results this long after the job's end, if nobody has fetched them
    #[arg(long, value_name = "SECONDS", default_value_t = Times::DEFAULT.keep)]
    pub keep: u32,
    /// Print the job's ID and return, while the job keeps running. Come back to it with `secmpi attach`, `status` or
    /// `stop`
    #[arg(long)]
    pub detach: bool,
    /// Have this attestation service check the nodes; see `secmpi attest serve` [default: this command checks them
    /// itself]
    #[arg(long, value_name = "KEY@HOST:PORT")]
    pub attest: Option<String>,
    /// With --local, save every packet between the nodes to this file, in pcap format
    #[arg(long, value_name = "FILE")]
    pub capture: Option<PathBuf>,
    #[command(flatten)]
    pub nodes: NodeArgs,
    #[command(flatten)]
    pub slurm: SlurmArgs,
}

impl Options {
    pub fn is_staged(&self) -> bool {
        !self.stage_in.is_empty() || !self.stage_out.is_empty()
    }

    /// Puts a task's index where a path has `%a`, as sbatch does in the names of its files.
    pub fn fill_in_array_index(&mut self, index: u32) {
        for path in self.receipt.iter_mut().chain(&mut self.in_volume.write) {
            *path = path.to_string_lossy().replace("%a", &index.to_string()).into();
        }
    }

    pub fn times(&self) -> Times {
        Times { patience: self.patience, grace: self.grace, keep: self.keep }
    }

    /// Results must not cross the network in clear, unless the owner has said so.
    pub fn check_results(&self) -> Result<()> {
        // What is staged into a volume stays there.
        let works_privately = self.is_staged() || self.slurm.login.is_some();
        let has_results = if self.volume.is_some() { !self.stage_out.is_empty() } else { works_privately };
        if has_results { shares::check_before_start(&self.stage_out, &self.share) } else { Ok(()) }
    }

    /// The plan and the job's record hold these paths as text.
    pub fn check_names(&self) -> Result<()> {
        self.in_volume.directory()?;
        let here = [std::env::current_dir()?];
        for path in here.iter().chain(&self.stage_out).chain(&self.share).chain(&self.mpirun).chain(&self.receipt) {
            ensure!(path.to_str().is_some(), "{} is not UTF-8: rename it", path.display());
        }
        Ok(())
    }
}
