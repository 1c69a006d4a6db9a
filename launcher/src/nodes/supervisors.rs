//! Asks the supervisors of a cluster directory whether its nodes have stopped, and why.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::join_all;
use secmpi_glue::supervisor::{NodeState, NodeStatus, SupervisorClient, SupervisorError};
use secmpi_qemu::Call;
use tokio::task::spawn_blocking;

use super::cluster_directory::ClusterDirectory;
use super::guest_host::GuestHost;

/// A VM's connections close a moment before its supervisor knows why, so it is asked several times.
const ATTEMPTS: usize = 20;
const PAUSE: Duration = Duration::from_millis(100);
/// Many nodes may fall silent together, and one answer serves them all for this long.
const ANSWER_LIFETIME: Duration = Duration::from_secs(1);

pub(super) struct Supervisors {
    directory: ClusterDirectory,
    /// Their logins stay open between questions. `None` until the first.
    other_hosts: Option<Vec<GuestHost>>,
    last_answer: Option<(Instant, Answer)>,
}

#[derive(Default)]
struct Answer {
    nodes: Vec<NodeStatus>,
    /// A line for each supervisor that has ended.
    absences: Vec<String>,
}

impl Supervisors {
    pub fn of(directory: &Path) -> Self {
        Self { directory: ClusterDirectory::at(directory), other_hosts: None, last_answer: None }
    }

    /// Why the VM `name` has stopped, if its supervisor says that it has.
    pub async fn stop_cause(&mut self, name: &str) -> Result<Option<String>> {
        if self.last_answer.as_ref().is_none_or(|(when, _)| when.elapsed() > ANSWER_LIFETIME) {
            let answer = self.ask().await?;
            self.last_answer = Some((Instant::now(), answer));
        }
        let mut nodes = self.last_answer.iter().flat_map(|(_, answer)| &answer.nodes);
        let node = nodes.find(|node| node.name == name);
        Ok(node.and_then(|node| node.state.stop_cause()).map(String::from))
    }

    /// A line for each thing that is wrong. Hosts that cannot be reached add none.
    pub async fn troubles(&mut self) -> Result<Vec<String>> {
        for _ in 0..ATTEMPTS {
            let answer = self.ask().await?;
            let lines = [explain(&answer.nodes), answer.absences].concat();
            if !lines.is_empty() {
                return Ok(lines);
            }
            tokio::time::sleep(PAUSE).await;
        }
        Ok(Vec::new())
    }

    async fn ask(&mut self) -> Result<Answer> {
        let Some(state) = self.directory.local_supervisor() else { return self.ask_other_hosts().await };
        let list = move || SupervisorClient::connect_if_running(&state)?.map(|mut client| client.nodes()).transpose();
        let mut answer = Answer::default();
        match spawn_blocking(list).await?? {
            Some(nodes) => answer.nodes = nodes,
            None => {
                let directory = self.directory.path.display();
                answer.absences.push(format!("cluster {directory}: {}", SupervisorError::NotRunning));
            }
        }
        Ok(answer)
    }

    /// Forgets the hosts that do not answer, so that no login is tried over and over.
    async fn ask_other_hosts(&mut self) -> Result<Answer> {
        let mut hosts = match self.other_hosts.take() {
            Some(hosts) => hosts,
            None => GuestHost::all(self.directory.other_hosts()?.unwrap_or_default()),
        };
        for host in &mut hosts {
            host.may_prompt = false;
        }
        let replies = join_all(hosts.iter_mut().map(list_nodes)).await;
        let answering = self.other_hosts.insert(Vec::new());
        let mut answer = Answer::default();
        for (host, reply) in hosts.into_iter().zip(replies) {
            match reply {
                Ok(Some(nodes)) => answer.nodes.extend(nodes),
                Ok(None) => answer.absences.push(format!("{:#}", host.blame(SupervisorError::NotRunning.into()))),
                Err(error) => {
                    tracing::debug!("cannot ask a supervisor: {error:#}");
                    continue;
                }
            }
            answering.push(host);
        }
        Ok(answer)
    }
}

/// `None` if the host's supervisor has ended.
async fn list_nodes(host: &mut GuestHost) -> Result<Option<Vec<NodeStatus>>> {
    host.ask(Call::List).await
}

fn explain(nodes: &[NodeStatus]) -> Vec<String> {
    let explain_one = |node: &NodeStatus| match &node.state {
        NodeState::Stopped { cause } => Some(format!("{} stopped: {cause}; `secmpi vm reset` restores it", node.name)),
        NodeState::Ready { silent_seconds: seconds @ 1.., .. } => {
            Some(format!("{} has sent no heartbeat for {seconds} s; `secmpi vm list` shows its state", node.name))
        }
        _ => None,
    };
    nodes.iter().filter_map(explain_one).collect()
}
