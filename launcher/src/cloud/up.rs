//! `secmpi cloud up`: checks, records, creates, writes the cluster, and runs a first job on it.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{PathBuf, absolute};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use secmpi_proto::plan::MAX_NODES;

use super::directory::{Directory, VERSION};
use super::guest::Guest;
use super::provider::{Cloud, CloudVendor, LaunchOrder, Site};
use super::readiness::StartedNodes;
use crate::console;

/// Makes the driver of a site's cloud, for a dry run or not.
type Driver = fn(&Site, bool) -> Box<dyn Cloud>;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Start the nodes on this cloud
    #[arg(long)]
    provider: CloudVendor,
    /// Boot the image in this directory, which `secmpi image build --owner KEY` wrote
    #[arg(long, value_name = "DIR")]
    image: PathBuf,
    /// Write the list of nodes, their policy and the record of what was made to this directory
    #[arg(long, value_name = "DIR")]
    cluster: PathBuf,
    /// Start this many nodes
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=MAX_NODES as i64))]
    nodes: u32,
    /// Start the nodes in this zone (Google), location (Azure) or region (AWS)
    #[arg(long, value_name = "NAME", visible_aliases = ["zone", "region"], value_parser = name)]
    location: String,
    /// Let only these addresses reach the nodes' agents, such as 203.0.113.7/32. Your own public address must be among
    /// them
    #[arg(long, value_name = "CIDR", value_parser = network)]
    allow: String,
    /// Use this machine type [default: n2d-standard-2 on Google, Standard_DC2as_v6 on Azure, m6a.large on AWS]
    #[arg(long, value_name = "TYPE", value_parser = name)]
    machine: Option<String>,
    /// Give each node this many slots for ranks [default: one for each vCPU]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=65535))]
    slots: Option<u64>,
    /// Use this project ID (Google), subscription (Azure) or account (AWS) [default: the current one of gcloud, az or
    /// aws]
    #[arg(long, value_name = "ID", visible_aliases = ["project", "subscription"], value_parser = name)]
    account: Option<String>,
    /// On AWS, upload the image through this S3 bucket, which the role `vmimport` must be able to read
    #[arg(long, value_name = "NAME", required_if_eq("provider", "aws"), value_parser = name)]
    bucket: Option<String>,
    /// Wait this long for the agents to answer once the nodes have started
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    wait: u32,
    /// After a failure, keep what was made so that you can examine it. It costs money until you run `secmpi cloud down`
    #[arg(long)]
    keep: bool,
    /// Print what would be made, with its policy and level, and make nothing. This needs no account
    #[arg(long)]
    dry_run: bool,
}

/// The clouds' commands give meaning to more than spaces: to `-`, `@`, `file://`, commas and braces.
fn name(text: &str) -> Result<String> {
    let plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c));
    ensure!(plain && text.starts_with(|c: char| c.is_ascii_alphanumeric()), "use letters, digits and `-_.:`");
    Ok(text.into())
}

fn network(text: &str) -> Result<String> {
    let (address, bits) = text.split_once('/').unwrap_or((text, "32"));
    let parsed = address.parse::<Ipv4Addr>().ok().zip(bits.parse::<u32>().ok().filter(|bits| *bits <= 32));
    let (address, bits) = parsed.context("write an IPv4 address or network, such as 203.0.113.0/24")?;
    ensure!(address.to_bits().trailing_zeros() >= 32 - bits, "{address} is not the start of a /{bits}");
    Ok(format!("{address}/{bits}"))
}

pub(super) fn run(args: &Args, driver: Driver) -> Result<()> {
    let place = args.cluster.display();
    ensure!(args.bucket.is_none() || args.provider == CloudVendor::Aws, "only AWS takes --bucket");
    let (guest, disk, scratch) =
        (Guest::measure(&args.image)?, absolute(args.image.join("disk.img"))?, tempfile::tempdir()?);
    ensure!(disk.is_file(), "{} is missing: build the image again", disk.display());
    let order = LaunchOrder {
        disk: &disk,
        scratch: scratch.path(),
        machine: args.machine(),
        nodes: args.nodes,
        owner: &args.allow,
    };
    let is_free = || !Directory::has_nodes(&args.cluster);
    ensure!(
        is_free(),
        "{place} holds a cluster already: delete that with `secmpi cloud down`, or name another directory"
    );

    let mut site = Site {
        version: VERSION,
        provider: args.provider,
        id: format!("secmpi{}", hex::encode(secmpi_wire::random::<6>())),
        account: String::new(),
        location: args.location.clone(),
        bucket: args.bucket.clone(),
    };
    if args.dry_run {
        return dry_run(args, site, &order, &guest, driver);
    }
    site.account = args.account(&site, driver)?;
    let cloud = driver(&site, false);
    let vcpus = cloud.check(&order).context("nothing was made")?;

    fs::create_dir_all(&args.cluster).with_context(|| format!("cannot create {place}"))?;
    let directory = Directory::lock(&args.cluster).with_context(|| place.to_string())?;
    ensure!(is_free(), "another command has just made a cluster in {place}: name another directory");
    if let Some(earlier) = directory.site()? {
        console::note("deleting what an earlier `up` left");
        driver(&earlier, false).delete()?;
    }
    directory.record(&site)?;
    let down = format!("`secmpi cloud down --cluster {}`", shlex::try_quote(&place.to_string())?);
    let started = cloud.create(&order).and_then(|nodes| {
        ensure!(
            nodes.len() == args.nodes as usize,
            "the cloud started {}, which is not the number that was asked for",
            console::counted(nodes.len(), "node")
        );
        let started = StartedNodes { cloud: &*cloud, nodes: &nodes, directory: &directory };
        started.await_agents(Duration::from_secs(args.wait.into()))?;
        let policy = guest.policy(&site, nodes.iter().map(|node| node.id.clone()).collect())?;
        directory.write(&nodes, args.slots.unwrap_or(vcpus), &policy.to_toml())?;
        started.run_first_job()?;
        Ok(policy.minimum)
    });
    let error = match started {
        Ok(level) => {
            let nodes = console::counted(args.nodes as usize, "node");
            console::note(format_args!(
                "{nodes} up, at the level {level}; the cluster costs money until you run {down}"
            ));
            return Ok(());
        }
        Err(error) => error,
    };
    console::note(format_args!("{error:#}"));
    ensure!(!args.keep, "what was made is kept, and costs money until you run {down}");
    cloud
        .delete()
        .and_then(|()| directory.forget())
        .with_context(|| format!("some of what was made is left, and costs money; run {down}"))?;
    bail!("the cluster did not start, and all that was made for it is deleted; --keep would leave it running")
}

/// Prints the commands, the policy and the level. With a login it also makes the checks that need one.
fn dry_run(args: &Args, mut site: Site, order: &LaunchOrder, guest: &Guest, driver: Driver) -> Result<()> {
    match driver(&site, true).check_login() {
        Ok(()) => {
            site.account = args.account(&site, driver)?;
            driver(&site, true).check(order).context("nothing was made")?;
        }
        Err(error) => {
            console::note(format_args!("your account and the machine type are not checked: {error:#}"));
            site.account = args.account.clone().unwrap_or_else(|| "ACCOUNT".into());
        }
    }
    driver(&site, true).create(order)?;
    let instances = (0..args.nodes).map(|index| format!("INSTANCEID{index}")).collect();
    let policy = guest.policy(&site, instances)?;
    let level = policy.minimum;
    console::print_result(&format!("\n{}\n# Nodes that meet this policy give the level {level}.", policy.to_toml()))?;
    Ok(())
}

impl Args {
    fn account(&self, site: &Site, driver: Driver) -> Result<String> {
        match &self.account {
            Some(account) => Ok(account.clone()),
            None => driver(site, true).default_account(),
        }
    }

    fn machine(&self) -> &str {
        self.machine.as_deref().unwrap_or(match self.provider {
            CloudVendor::Gcp => "n2d-standard-2",
            // Genoa. No report from a Milan host, which the sizes of version 5 have, has met the default policy.
            CloudVendor::Azure => "Standard_DC2as_v6",
            CloudVendor::Aws => "m6a.large",
        })
    }
}
