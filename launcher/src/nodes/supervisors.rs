//! Asks the supervisors of a cluster directory why its nodes have stopped.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use secmpi_glue::supervisor::{NodeState, NodeStatus, SupervisorClient, SupervisorError};
use secmpi_qemu::Call;

use super::cluster_directory::ClusterDirectory;
use super::guest_host::GuestHost;

/// A VM's connections close a moment before its supervisor knows why, so it is asked several times.
const ATTEMPTS: usize = 20;
const PAUSE: Duration = Duration::from_millis(100);

/// A line for each thing that is wrong. Hosts that cannot be reached add none.
pub(super) async fn stopped_nodes(directory: &Path) -> Result<Vec<String>> {
    let directory = ClusterDirectory::at(directory);
    let mut other_hosts = match directory.other_hosts()? {
        Some(records) => GuestHost::all(records),
        None => Vec::new(),
    };
    for host in &mut other_hosts {
        host.may_prompt = false;
    }
    for _ in 0..ATTEMPTS {
        let lines = match directory.local_supervisor() {
            Some(state) => ask_this_machine(&directory, &state)?,
            None => ask_other_hosts(&mut other_hosts).await,
        };
        if !lines.is_empty() {
            return Ok(lines);
        }
        tokio::time::sleep(PAUSE).await;
    }
    Ok(Vec::new())
}

fn ask_this_machine(directory: &ClusterDirectory, state: &Path) -> Result<Vec<String>> {
    match SupervisorClient::connect_if_running(state)? {
        Some(mut supervisor) => Ok(explain(&supervisor.nodes()?)),
        None => Ok(vec![format!("cluster {}: {}", directory.path.display(), SupervisorError::NotRunning)]),
    }
}

/// Removes the hosts that do not answer, so that they are not tried again.
async fn ask_other_hosts(hosts: &mut Vec<GuestHost>) -> Vec<String> {
    let answers = join_all(hosts.iter_mut().map(|host| host.ask::<Option<Vec<NodeStatus>>>(Call::List))).await;
    let mut lines = Vec::new();
    for (host, answer) in std::mem::take(hosts).into_iter().zip(answers) {
        match answer {
            Ok(Some(nodes)) => lines.extend(explain(&nodes)),
            Ok(None) => lines.push(format!("{:#}", host.blame(SupervisorError::NotRunning.into()))),
            Err(error) => {
                tracing::debug!("cannot ask a supervisor: {error:#}");
                continue;
            }
        }
        hosts.push(host);
    }
    lines
}

fn explain(nodes: &[NodeStatus]) -> Vec<String> {
    let explain_one = |node: &NodeStatus| match &node.state {
        NodeState::Stopped { cause } => Some(format!("{} stopped: {cause}; `secmpi vm reset` restores it", node.name)),
        NodeState::Ready { silent_seconds: seconds @ 1.., .. } => {
            Some(format!("{} has sent no heartbeat for {seconds} s; `secmpi vm list` will tell why", node.name))
        }
        _ => None,
    };
    nodes.iter().filter_map(explain_one).collect()
}
