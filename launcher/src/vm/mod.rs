//! `secmpi vm`: enclave VMs on this machine or on other hosts.

mod directory;
mod guests;
mod host;
mod image;
mod options;
mod plan;
mod up;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use secmpi_qemu::{Node, State};

use crate::{arm, console};
use directory::Directory;
use guests::{Guest, describe};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Boot guests, and write the cluster directory that `run --cluster` and `shell --cluster` take
    Up {
        #[command(flatten)]
        cluster: Cluster,
        #[command(flatten)]
        options: Box<options::Options>,
    },
    /// Show each guest's state, and why any has stopped
    List {
        #[command(flatten)]
        cluster: Cluster,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Return guests to their measured state, ending any job on them
    Reset {
        #[command(flatten)]
        cluster: Cluster,
        /// The guests to reset [default: all]
        #[arg(value_name = "NODE")]
        nodes: Vec<String>,
    },
    /// Open the console of an Arm node, on which a Linux primary has a shell
    Login {
        #[command(flatten)]
        cluster: Cluster,
        #[arg(value_name = "NODE", default_value = "node1")]
        node: String,
    },
    /// End the guests, and remove their state
    Down {
        #[command(flatten)]
        cluster: Cluster,
        /// Give up hosts that cannot be reached, with whatever is left on them
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
struct Cluster {
    /// The cluster's directory
    #[arg(long = "cluster", value_name = "DIR")]
    path: PathBuf,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let (Verb::Up { cluster, .. }
    | Verb::List { cluster, .. }
    | Verb::Reset { cluster, .. }
    | Verb::Login { cluster, .. }
    | Verb::Down { cluster, .. }) = &args.verb;
    let directory = Directory { path: cluster.path.clone() };
    match (&args.verb, arm::Cluster::at(&cluster.path)) {
        (Verb::Up { .. }, Some(_)) => Err(anyhow!("it holds a cluster already: end that with `secmpi vm down`")),
        (Verb::List { json, .. }, Some(arm)) => {
            arm.listing(*json).and_then(|text| Ok(console::print_result(&text).map(drop)?))
        }
        (Verb::Reset { nodes, .. }, Some(arm)) => arm.reset(nodes),
        (Verb::Login { node, .. }, Some(arm)) => arm.login(node),
        (Verb::Down { .. }, Some(arm)) => arm.take_down(),
        (Verb::Up { options, .. }, None) => up::run(&directory, options),
        (Verb::List { json, .. }, None) => console::block_on(list(&directory, *json)),
        (Verb::Reset { nodes, .. }, None) => console::block_on(async { directory.guests()?.reset(nodes).await }),
        (Verb::Login { .. }, None) => Err(anyhow!("only Arm nodes have a login; in other guests, use `secmpi shell`")),
        (Verb::Down { force, .. }, None) => console::block_on(down(&directory, *force)),
    }
    .with_context(|| format!("cluster {}", cluster.path.display()))?;
    Ok(ExitCode::SUCCESS)
}

/// Why guests of this cluster have stopped, a line each, as their hosts tell it. Empty for other kinds of cluster.
pub(crate) fn stopped_nodes(cluster: &Path) -> Vec<String> {
    const LIMIT: Duration = Duration::from_secs(15);
    let directory = Directory { path: cluster.to_owned() };
    if !directory.has_guests() {
        return arm::Cluster::at(cluster).map(|arm| arm.troubles()).unwrap_or_default();
    }
    console::block_on(async { tokio::time::timeout(LIMIT, troubles(&directory)).await? }).unwrap_or_default()
}

async fn troubles(directory: &Directory) -> Result<Vec<String>> {
    let explain = |node: Node| match node.state {
        State::Stopped { cause } => Some(format!("{} stopped: {cause}; `secmpi vm reset` restores it", node.name)),
        State::Ready { silent_seconds: seconds @ 1.., .. } => {
            Some(format!("{} has sent no heartbeat for {seconds} s; `secmpi vm list` will tell why", node.name))
        }
        _ => None,
    };
    let mut guests = directory.guests()?;
    guests.hosts.iter_mut().for_each(|host| host.may_prompt = false);
    // A guest's connections close a moment before its supervisor knows why.
    for _ in 0..20 {
        let (mut answers, mut lines) = (guests.survey().await.into_iter(), Vec::new());
        guests.hosts.retain(|host| {
            let Some(Ok(nodes)) = answers.next() else { return false };
            let place = host.place.name.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
            match nodes {
                Some(nodes) => lines.extend(nodes.into_iter().filter_map(explain)),
                None => {
                    lines.push(format!("the cluster's guests{place} are not running: start them with `secmpi vm up`"))
                }
            }
            true
        });
        if !lines.is_empty() {
            return Ok(lines);
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(Vec::new())
}

/// Shows the guests of the hosts that answer, and fails if any does not.
async fn list(directory: &Directory, json: bool) -> Result<()> {
    let (guests, outcome) = directory.guests()?.list().await;
    if guests.is_empty() {
        return outcome;
    } else if json {
        console::print_result(&serde_json::to_string_pretty(&guests)?)?;
        return outcome;
    }
    let width = guests.iter().filter_map(|guest| Some(guest.host.as_ref()?.len().max(4) + 1)).max().unwrap_or(0);
    console::print(&format!("{:8} {:width$.width$}{:22} {:15} STATE", "NODE", "HOST", "AGENT", "ADDRESS"))?;
    for Guest { node: Node { name, agent, address, state }, host } in guests {
        let host = host.unwrap_or_default();
        console::print(&format!("{name:8} {host:width$}{agent:22} {address:15} {}", describe(&state)))?;
    }
    outcome
}

async fn down(directory: &Directory, force: bool) -> Result<()> {
    ensure!(directory.path.is_dir(), "there is no such directory");
    if !directory.has_guests() {
        console::note(format_args!("{} has no guests", directory.path.display()));
        return Ok(());
    }
    directory.take_down(directory.guests(), force).await
}
