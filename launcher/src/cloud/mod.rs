//! `secmpi cloud`: starts and deletes a cluster on a cloud, through that cloud's own command.
//!
//! All that one cluster makes bears a random ID, which is recorded before anything is made. Deleting looks for that
//! ID, so it finds even what a failed step left, and nothing else.

mod aws;
mod azure;
mod directory;
mod gcp;
mod guest;
mod provider;
mod readiness;
mod tool;
mod up;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use directory::Directory;
use provider::{Cloud, CloudVendor, Site};
use tool::Tool;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Upload an image, start nodes from it, write their cluster directory, and run a test job on them
    Up(up::Args),
    /// Delete everything that `secmpi cloud up` made for a cluster, and nothing else
    Down(DownArgs),
}

#[derive(clap::Args)]
pub(crate) struct DownArgs {
    /// Delete the cluster of this directory, which `secmpi cloud up` wrote
    #[arg(long, value_name = "DIR")]
    cluster: PathBuf,
    /// Refuse unless the cluster is on this cloud
    #[arg(long)]
    provider: Option<CloudVendor>,
    /// Print the commands that would delete what is left, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Up(args) => up::run(&args, driver),
        Command::Down(args) => down(&args).with_context(|| format!("cannot take down {}", args.cluster.display())),
    }
    .map(|()| ExitCode::SUCCESS)
}

fn driver(site: &Site, dry_run: bool) -> Box<dyn Cloud> {
    let (site, tool) = (site.clone(), |program, common: &[&str]| Tool::new(program, common, dry_run));
    match site.provider {
        CloudVendor::Gcp => Box::new(gcp::Gcp { gcloud: tool("gcloud", &["--quiet"]), site }),
        CloudVendor::Azure => {
            Box::new(azure::Azure { az: tool("az", &["--only-show-errors", "--output", "json"]), site })
        }
        CloudVendor::Aws => {
            Box::new(aws::Aws { aws: tool("aws", &["--output", "json", "--region", &site.location]), site })
        }
    }
}

fn down(args: &DownArgs) -> Result<()> {
    let directory = Directory::lock(&args.cluster)?;
    let site = directory.site()?.context("`secmpi cloud up` has made nothing for it")?;
    ensure!(args.provider.is_none_or(|named| named == site.provider), "it is on {}", site.provider);
    driver(&site, args.dry_run).delete()?;
    if args.dry_run { Ok(()) } else { directory.forget() }
}
