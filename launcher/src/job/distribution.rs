//! Giving a node its plan. The plan grows with the job, so in a large one only the first node gets it from the owner.

use anyhow::Result;
use secmpi_proto::control::{Join, Warnings};
use secmpi_proto::distribution::JoinByDigest;
use secmpi_proto::plan::Plan;
use secmpi_proto::routes;

use super::reach::Job;

/// With up to this many nodes, sending each the plan is quicker than one more handshake for each.
const FEW_NODES: usize = 8;

/// `digest` is the plan's. The first node must have joined before any other.
pub(super) async fn join(job: &Job, node: usize, plan: &Plan, digest: [u8; 32]) -> Result<Warnings> {
    if node > 0 && plan.nodes.len() > FEW_NODES {
        let first = &plan.nodes[0];
        let candidates = routes::candidates(&plan.nodes[node].addresses, &first.addresses);
        let addresses = candidates.into_iter().map(|ip| (ip, first.port).into()).collect();
        let request = JoinByDigest { digest, first_node: job.record.nodes[0].key, addresses };
        if let Some(warnings) = job.call(node, request).await? {
            return Ok(warnings);
        }
    }
    Ok(job.call(node, Join(Box::new(plan.clone()))).await?)
}
