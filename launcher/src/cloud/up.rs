//! `secmpi cloud up`: checks, records, creates, waits for the agents, and writes the cluster.

use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::path::{PathBuf, absolute};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use secmpi_proto::control::AGENT_PORT;
use secmpi_proto::plan::MAX_NODES;

use super::directory::{Directory, VERSION};
use super::guest::Guest;
use super::provider::{Cloud, CloudVendor, Instance, LaunchOrder, Site};
use super::tool::printable;
use crate::console;

const CONSOLE_LINES: usize = 15;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Start the nodes on this cloud
    #[arg(long)]
    provider: CloudVendor,
    /// The directory that `secmpi image build --owner KEY` wrote
    #[arg(long, value_name = "DIR")]
    image: PathBuf,
    /// Write the nodes, their policy and the record of what was made here
    #[arg(long, value_name = "DIR")]
    cluster: PathBuf,
    /// Start this many
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=MAX_NODES as i64))]
    nodes: u32,
    /// Google's zone, Azure's location or AWS's region
    #[arg(long, value_name = "NAME", visible_aliases = ["zone", "region"], value_parser = name)]
    location: String,
    /// Let these addresses reach the agents, such as 203.0.113.7/32
    #[arg(long, value_name = "CIDR", value_parser = network)]
    allow: String,
    /// The machine type [default: n2d-standard-2, Standard_DC2as_v5 or m6a.large]
    #[arg(long, value_name = "TYPE", value_parser = name)]
    machine: Option<String>,
    /// Ranks on each node [default: one for each vCPU]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=65535))]
    slots: Option<u64>,
    /// Google's project ID, Azure's subscription or AWS's account [default: that of the cloud's command]
    #[arg(long, value_name = "ID", visible_aliases = ["project", "subscription"], value_parser = name)]
    account: Option<String>,
    /// On AWS: upload through this S3 bucket, which the role `vmimport` can read
    #[arg(long, value_name = "NAME", required_if_eq("provider", "aws"), value_parser = name)]
    bucket: Option<String>,
    /// Wait this long for the agents, once the nodes are started
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    wait: u32,
    /// After a failure, leave what was made for you to look at
    #[arg(long)]
    keep: bool,
    /// Make the checks, and only print what would be made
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

pub(super) fn run(args: &Args, driver: fn(&Site, bool) -> Box<dyn Cloud>) -> Result<()> {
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
    ensure!(is_free(), "{place} holds a cluster: take that down, or name another directory");

    let mut site = Site {
        version: VERSION,
        provider: args.provider,
        id: format!("secmpi{}", hex::encode(secmpi_wire::random::<6>())),
        account: String::new(),
        location: args.location.clone(),
        bucket: args.bucket.clone(),
    };
    site.account = args.account.clone().map_or_else(|| driver(&site, true).default_account(), Ok)?;
    let cloud = driver(&site, args.dry_run);
    let vcpus = cloud.check(&order).context("nothing was made")?;
    if args.dry_run {
        return cloud.create(&order).map(drop);
    }

    fs::create_dir_all(&args.cluster).with_context(|| format!("cannot create {place}"))?;
    let directory = Directory::lock(&args.cluster).with_context(|| place.to_string())?;
    ensure!(is_free(), "{place} has just got a cluster");
    if let Some(earlier) = directory.site()? {
        console::note("deleting what an earlier `up` left");
        driver(&earlier, false).delete()?;
    }
    directory.record(&site)?;
    let down = format!("`secmpi cloud down --cluster {}`", shlex::try_quote(&place.to_string())?);
    let started = cloud.create(&order).and_then(|nodes| {
        ensure!(nodes.len() == args.nodes as usize, "{} was started", console::counted(nodes.len(), "node"));
        await_agents(&*cloud, &nodes, &directory, Duration::from_secs(args.wait.into()))?;
        directory.write(&nodes, args.slots.unwrap_or(vcpus), &guest.policy(&site, &nodes)?)
    });
    let Err(error) = started else {
        console::note(format_args!(
            "{} up; they cost money until {down}",
            console::counted(args.nodes as usize, "node")
        ));
        return Ok(());
    };
    console::note(format_args!("{error:#}"));
    ensure!(!args.keep, "what was made is kept, and costs money until {down}");
    cloud
        .delete()
        .and_then(|()| directory.forget())
        .with_context(|| format!("some of what was made is left; run {down}"))?;
    bail!("the cluster did not start, and all that was made for it is deleted")
}

impl Args {
    fn machine(&self) -> &str {
        self.machine.as_deref().unwrap_or(match self.provider {
            CloudVendor::Gcp => "n2d-standard-2",
            CloudVendor::Azure => "Standard_DC2as_v5",
            CloudVendor::Aws => "m6a.large",
        })
    }
}

fn await_agents(cloud: &dyn Cloud, nodes: &[Instance], directory: &Directory, limit: Duration) -> Result<()> {
    console::note("waiting for the agents");
    let (began, pause) = (Instant::now(), Duration::from_secs(2));
    for node in nodes {
        while TcpStream::connect_timeout(&(node.public, AGENT_PORT).into(), pause).is_err() {
            if began.elapsed() >= limit {
                let advice = "check that --allow holds the address from which you connect";
                let shown = show_console(cloud, node, directory)
                    .unwrap_or_else(|error| format!("Its console cannot be read: {error:#}"));
                bail!("no agent answers on {} at {}: {advice}. {shown}", node.id, node.public);
            }
            std::thread::sleep(pause);
        }
    }
    Ok(())
}

fn show_console(cloud: &dyn Cloud, node: &Instance, directory: &Directory) -> Result<String> {
    let (log, path) = (printable(&cloud.console(node)?), directory.path.join("console.log"));
    fs::write(&path, &log)?;
    let lines: Vec<&str> = log.lines().filter(|line| !line.is_empty()).collect();
    Ok(format!(
        "Its console is in {}, and ends:\n{}",
        path.display(),
        lines[lines.len().saturating_sub(CONSOLE_LINES)..].join("\n")
    ))
}
