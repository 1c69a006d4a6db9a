//! A cluster's guests, on all of its hosts at once.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::join_all;
use secmpi_glue::supervisor::{NodeState, NodeStatus};
use secmpi_qemu::Call;
use serde::Serialize;

use crate::console;
use crate::nodes::GuestHost;

const NOT_RUNNING: &str = "its guests are not running: start them with `secmpi vm up`";

pub(super) struct Guests {
    pub(super) hosts: Vec<GuestHost>,
}

#[derive(Serialize)]
pub(super) struct Guest {
    #[serde(flatten)]
    pub(super) node: NodeStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) host: Option<String>,
}

/// All the values, or an error that has a line for each failure.
pub(super) fn all<T>(results: impl IntoIterator<Item = Result<T>>) -> Result<Vec<T>> {
    let mut failures = Vec::new();
    let values = results.into_iter().filter_map(|result| result.map_err(|e| failures.push(format!("{e:#}"))).ok());
    let values = values.collect();
    if failures.is_empty() { Ok(values) } else { Err(anyhow!(failures.join("\n"))) }
}

pub(super) fn describe(state: &NodeState) -> String {
    match state {
        NodeState::Starting { stage } => stage.clone(),
        NodeState::Ready { silent_seconds: seconds @ 1.., .. } => format!("no heartbeat for {seconds} s"),
        NodeState::Ready { start_seconds, restored: true, .. } => format!("ready, restored in {start_seconds:.1} s"),
        NodeState::Ready { start_seconds, .. } => format!("ready, booted in {start_seconds:.1} s"),
        NodeState::Stopped { cause } => format!("stopped: {cause}"),
    }
}

async fn nodes_of(host: &mut GuestHost) -> Result<Vec<NodeStatus>> {
    let nodes: Option<_> = host.ask(Call::List).await?;
    nodes.context(NOT_RUNNING).map_err(|error| host.blame(error))
}

impl Guests {
    /// For each host, its nodes unless their supervisor is gone.
    pub(super) async fn survey(&mut self) -> Vec<Result<Option<Vec<NodeStatus>>>> {
        join_all(self.hosts.iter_mut().map(|host| host.ask(Call::List))).await
    }

    /// The guests of the hosts that answer, and what is wrong with the others.
    pub(super) async fn list(&mut self) -> (Vec<Guest>, Result<()>) {
        let answers = join_all(self.hosts.iter_mut().map(nodes_of)).await;
        let mut guests = Vec::new();
        let outcome = all(answers.into_iter().zip(&self.hosts).map(|(nodes, host)| {
            guests.extend(nodes?.into_iter().map(|node| Guest { node, host: host.record.name.clone() }));
            Ok(())
        }));
        (guests, outcome.map(drop))
    }

    /// Resets the named guests, or all. Only their own hosts must answer.
    pub(super) async fn reset(mut self, chosen: &[String]) -> Result<()> {
        let (mut guests, outcome) = self.list().await;
        let names = Vec::from_iter(guests.iter().map(|guest| guest.node.name.clone()));
        if let Some(unknown) = chosen.iter().find(|name| !names.contains(name)) {
            outcome?;
            bail!("it has no node {unknown:?}, only {}", names.join(", "));
        } else if chosen.is_empty() {
            outcome?;
        }
        let names = if chosen.is_empty() { &names } else { chosen };
        guests.retain(|guest| names.contains(&guest.node.name));
        self.hosts.retain(|host| guests.iter().any(|guest| guest.host == host.record.name));
        let resets = self.hosts.iter_mut().map(|host| {
            let on_this_host = guests.iter().filter(|guest| guest.host == host.record.name);
            let names = on_this_host.map(|guest| guest.node.name.clone()).collect();
            host.ask::<()>(Call::Reset(names))
        });
        all(join_all(resets).await)?;
        self.wait(names).await.map(drop)
    }

    /// Shows each change until the named nodes are ready, and returns them. A failure carries the node's last output.
    pub(super) async fn wait(&mut self, names: &[String]) -> Result<Vec<NodeStatus>> {
        let mut shown: Vec<Option<NodeState>> = vec![None; names.len()];
        loop {
            let (guests, outcome) = self.list().await;
            outcome?;
            let mut ready = Vec::new();
            for (name, shown) in names.iter().zip(&mut shown) {
                let guest = guests.iter().find(|guest| guest.node.name == *name);
                let Guest { node, host } = guest.with_context(|| format!("no host has {name}"))?;
                if let NodeState::Stopped { cause } = &node.state {
                    let host = self.hosts.iter_mut().find(|known| known.record.name == *host).expect("it was listed");
                    let output: String = host.ask(Call::LastOutput(name.clone())).await.unwrap_or_default();
                    return Err(host.blame(anyhow!("{name} did not start: {cause}{output}")));
                } else if shown.replace(node.state.clone()).as_ref() != Some(&node.state) {
                    console::note(format_args!("{name}: {}", describe(&node.state)));
                }
                ready.extend(matches!(node.state, NodeState::Ready { .. }).then(|| node.clone()));
            }
            if ready.len() == names.len() {
                return Ok(ready);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Ends the guests and removes their state, on every host that answers.
    pub(super) async fn down(&mut self) -> Result<()> {
        all(join_all(self.hosts.iter_mut().map(|host| host.ask::<()>(Call::Down))).await).map(drop)
    }
}
