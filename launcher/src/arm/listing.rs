//! What `secmpi vm list` shows of an Arm cluster.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use secmpi_glue::supervisor::NodeStatus;
use serde::{Deserialize, Serialize};

/// One VM. Its fields are those of `--json`.
#[derive(Serialize, Deserialize)]
pub(super) struct ListedVm {
    pub name: String,
    /// Where its owner reaches its agent.
    pub agent: Option<SocketAddr>,
    /// What the job's other VMs call it.
    pub address: Option<Ipv4Addr>,
    /// Why it has stopped, if it has.
    pub stopped: Option<String>,
}

impl From<NodeStatus> for ListedVm {
    fn from(status: NodeStatus) -> Self {
        let stopped = status.state.stop_cause().map(str::to_owned);
        Self { name: status.name, agent: status.agent, address: Some(status.address), stopped }
    }
}

pub(super) fn render(vms: &[ListedVm], json: bool) -> Result<String> {
    if json {
        return Ok(serde_json::to_string_pretty(vms)?);
    }
    let line = |vm: &ListedVm| match (&vm.stopped, vm.agent) {
        (Some(cause), _) => format!("{}: stopped: {cause}\n", vm.name),
        (None, Some(agent)) => format!("{}: up, at {agent}\n", vm.name),
        (None, None) => format!("{}: off, until `secmpi vm down` and `secmpi vm up`\n", vm.name),
    };
    Ok(vms.iter().map(line).collect())
}
