//! `secmpi vm`: enclave VMs on this machine or on other hosts.

mod directory;
mod guests;
mod image;
mod options;
mod plan;
pub(crate) mod submitted;
mod up;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use secmpi_glue::supervisor::NodeStatus;

use crate::arm::ArmCluster;
use crate::console;
use crate::nodes::ClusterDirectory;
use directory::GuestDirectory;
use guests::{Guest, describe};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Boot VMs (guests) here or on other hosts, and write the directory that `secmpi run --cluster` takes
    Up {
        #[command(flatten)]
        cluster: ClusterOption,
        #[command(flatten)]
        options: Box<options::Options>,
    },
    /// Show each guest's state, and why any has stopped
    List {
        #[command(flatten)]
        cluster: ClusterOption,
        /// Print the guests as JSON
        #[arg(long)]
        json: bool,
    },
    /// Return guests to the state that they had just after booting, which ends any job on them
    Reset {
        #[command(flatten)]
        cluster: ClusterOption,
        /// The guests to reset [default: all]
        #[arg(value_name = "NODE")]
        nodes: Vec<String>,
    },
    /// Open the console of an Arm node. It has a shell if the node's primary VM runs Linux
    Login {
        #[command(flatten)]
        cluster: ClusterOption,
        /// The node whose console to open
        #[arg(value_name = "NODE", default_value = "node1")]
        node: String,
    },
    /// End the guests, and remove their state
    Down {
        #[command(flatten)]
        cluster: ClusterOption,
        /// Forget hosts that cannot be reached, although guests may still be running on them
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
struct ClusterOption {
    /// Use this directory for the cluster's list of nodes, policy and state
    #[arg(long = "cluster", value_name = "DIR")]
    path: PathBuf,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let (Verb::Up { cluster, .. }
    | Verb::List { cluster, .. }
    | Verb::Reset { cluster, .. }
    | Verb::Login { cluster, .. }
    | Verb::Down { cluster, .. }) = &args.verb;
    let directory = GuestDirectory { cluster: ClusterDirectory::at(&cluster.path) };
    match (&args.verb, ArmCluster::at(&cluster.path)) {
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

/// Shows the guests of the hosts that answer, and fails if any does not.
async fn list(directory: &GuestDirectory, json: bool) -> Result<()> {
    let (guests, outcome) = directory.guests()?.list().await;
    if guests.is_empty() {
        return outcome;
    } else if json {
        console::print_result(&serde_json::to_string_pretty(&guests)?)?;
        return outcome;
    }
    let width = guests.iter().filter_map(|guest| Some(guest.host.as_ref()?.len().max(4) + 1)).max().unwrap_or(0);
    console::print(&format!("{:8} {:width$.width$}{:22} {:15} STATE", "NODE", "HOST", "AGENT", "ADDRESS"))?;
    for Guest { node: NodeStatus { name, agent, address, state }, host } in guests {
        let host = host.unwrap_or_default();
        let agent = agent.map(|agent| agent.to_string()).unwrap_or_default();
        console::print(&format!("{name:8} {host:width$}{agent:22} {address:15} {}", describe(&state)))?;
    }
    outcome
}

async fn down(directory: &GuestDirectory, force: bool) -> Result<()> {
    ensure!(directory.path().is_dir(), "there is no such directory");
    if !directory.cluster.has_guests() {
        console::note(format_args!("{} has no guests", directory.path().display()));
        return Ok(());
    }
    directory.take_down(directory.guests(), force).await
}
