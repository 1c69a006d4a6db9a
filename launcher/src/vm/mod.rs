//! `secmpi vm`: enclave VMs on this host.

mod directory;
mod up;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use secmpi_qemu::{Node, State};

use crate::console;
use directory::Directory;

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
        options: up::Options,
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
    /// End the guests, and remove their state
    Down {
        #[command(flatten)]
        cluster: Cluster,
    },
}

#[derive(clap::Args)]
struct Cluster {
    /// The cluster's directory
    #[arg(long = "cluster", value_name = "DIR")]
    path: PathBuf,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let (Verb::Up { cluster, .. } | Verb::List { cluster, .. } | Verb::Reset { cluster, .. } | Verb::Down { cluster }) =
        &args.verb;
    let directory = Directory::at(&cluster.path);
    let is_arm = crate::arm::Cluster::is_at(&cluster.path);
    match &args.verb {
        Verb::Up { .. } if is_arm => Err(anyhow::anyhow!("it holds a cluster already: end that with `secmpi vm down`")),
        Verb::List { json, .. } if is_arm => list_arm(&cluster.path, *json),
        Verb::Reset { .. } if is_arm => Err(anyhow::anyhow!("Arm nodes need no reset: each job boots them anew")),
        Verb::Down { .. } if is_arm => crate::arm::Cluster::take_down(&cluster.path),
        Verb::Up { options, .. } => up::run(&directory, options),
        Verb::List { json, .. } => list(&directory, *json),
        Verb::Reset { nodes, .. } => reset(&directory, nodes),
        Verb::Down { .. } => directory.take_down(),
    }
    .with_context(|| format!("cluster {}", cluster.path.display()))?;
    Ok(ExitCode::SUCCESS)
}

/// Why guests of this cluster have stopped, a line each, as their host tells it. Empty for other kinds of cluster.
pub(crate) fn stopped_nodes(cluster: &Path) -> Vec<String> {
    let guests = Directory::at(cluster).guests;
    if !guests.is_running() {
        let gone = "the cluster's guests are not running: start them with `secmpi vm up`";
        return Vec::from_iter(guests.exists().then(|| gone.to_owned()));
    }
    let explain = |node: Node| match node.state {
        State::Stopped { cause } => Some(format!("{} stopped: {cause}; `secmpi vm reset` restores it", node.name)),
        State::Ready { silent_seconds: seconds @ 1.., .. } => {
            Some(format!("{} has sent no heartbeat for {seconds} s; `secmpi vm list` will tell why", node.name))
        }
        _ => None,
    };
    // A guest's connections close a moment before its supervisor knows why.
    for _ in 0..20 {
        let lines: Vec<_> = guests.nodes().unwrap_or_default().into_iter().filter_map(explain).collect();
        if !lines.is_empty() {
            return lines;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    Vec::new()
}

fn describe(state: &State) -> String {
    match state {
        State::Starting { stage } => stage.clone(),
        State::Ready { silent_seconds: seconds @ 1.., .. } => format!("no heartbeat for {seconds} s"),
        State::Ready { start_seconds, restored: true, .. } => format!("ready, restored in {start_seconds:.1} s"),
        State::Ready { start_seconds, .. } => format!("ready, booted in {start_seconds:.1} s"),
        State::Stopped { cause } => format!("stopped: {cause}"),
    }
}

fn show_progress(node: &Node) {
    console::note(format_args!("{}: {}", node.name, describe(&node.state)));
}

fn list(directory: &Directory, json: bool) -> Result<()> {
    let nodes = directory.guests.nodes()?;
    let text = if json {
        serde_json::to_string_pretty(&nodes)?
    } else {
        let row =
            |Node { name, agent, address, state }| format!("{name:8} {agent:22} {address:12} {}\n", describe(&state));
        format!("{:8} {:22} {:12} STATE\n", "NODE", "AGENT", "ADDRESS")
            + &nodes.into_iter().map(row).collect::<String>()
    };
    Ok(console::print_result(&text).map(drop)?)
}

fn list_arm(cluster: &Path, json: bool) -> Result<()> {
    Ok(console::print_result(&crate::arm::Cluster::open(cluster)?.listing(json)).map(drop)?)
}

fn reset(directory: &Directory, chosen: &[String]) -> Result<()> {
    let all: Vec<_> = directory.guests.nodes()?.into_iter().map(|node| node.name).collect();
    if let Some(unknown) = chosen.iter().find(|name| !all.contains(name)) {
        bail!("it has no node {unknown:?}, only {}", all.join(", "));
    }
    let names = if chosen.is_empty() { &all } else { chosen };
    directory.guests.reset(names)?;
    directory.guests.wait(names, show_progress)
}
