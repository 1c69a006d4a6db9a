//! `--fabric`: choosing a provider of libfabric, and starting each node's carrier on it.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use secmpi_proto::fabric::{Choice, Endpoint, ListFabrics, OpenFabric, SOFTWARE_PROVIDERS};
use secmpi_proto::plan::Plan;

use super::reach::{Job, all_nodes};
use crate::console::{by_message, note};

const AUTO: &str = "auto";
/// The connections beside those of the job's nodes that a carrier has room for.
const SPARE_PEERS: usize = 32;

/// The owner's settings for libfabric, and where to find it.
fn environment(job: &Job) -> Vec<(OsString, OsString)> {
    // libfabric sizes its queues by this. Its default is too few for a large job, and more than some devices can hold.
    // The owner's own setting comes later, and so wins.
    let peers = ("FI_UNIVERSE_SIZE".into(), (job.nodes().len() + SPARE_PEERS).to_string().into());
    let is_wanted = |name: &OsString| name.as_encoded_bytes().starts_with(b"FI_") || name == "LD_LIBRARY_PATH";
    [peers].into_iter().chain(std::env::vars_os().filter(|(name, _)| is_wanted(name))).collect()
}

/// Each node's providers, best first.
async fn list(job: &Job) -> Vec<Result<Vec<String>>> {
    let ask = async |node| Ok(job.call(node, ListFabrics { environment: environment(job) }).await?);
    join_all(job.nodes().map(ask)).await
}

/// Lines that say which providers each node has.
pub(super) async fn describe(job: &Job) -> Vec<String> {
    let describe = |providers: Result<Vec<String>>| match providers {
        Ok(providers) if providers.is_empty() => "none".into(),
        Ok(providers) => providers.join(", "),
        Err(error) => format!("none; only --fabric needs one: {error:#}"),
    };
    let names = job.nodes().map(|node| job.name(node));
    by_message(names.zip(list(job).await.into_iter().map(describe)))
}

/// The first node's best provider that has an adapter, and that every other node has too.
fn choose(lists: &[Vec<String>]) -> Option<&String> {
    let is_shared = |provider: &String| lists.iter().all(|list| list.contains(provider));
    lists.first()?.iter().find(|provider| !SOFTWARE_PROVIDERS.contains(&provider.as_str()) && is_shared(provider))
}

/// Starts the carriers, and enters them in the plan and in the job's record. `wanted` is the option's value.
pub(super) async fn open(job: &mut Job, plan: &mut Plan, wanted: &str) -> Result<()> {
    let provider = if wanted == AUTO {
        let lists = Vec::from_iter(list(job).await.into_iter().map(Result::unwrap_or_default));
        let Some(provider) = choose(&lists) else {
            note("the nodes share no fabric with an adapter, so the job runs over TCP; `secmpi doctor` lists theirs");
            return Ok(());
        };
        provider.clone()
    } else {
        wanted.to_owned()
    };
    let endpoints = open_all(job, plan, &provider).await?;
    let names = job.nodes().map(|node| job.name(node));
    let layers = by_message(names.zip(endpoints.iter().map(|endpoint| endpoint.provider.clone())));
    ensure!(
        endpoints.iter().all(|endpoint| endpoint.provider == endpoints[0].provider),
        "the nodes' versions of libfabric speak different protocols ({}): install the same on every node",
        layers.join("; ")
    );
    plan.fabric = Some(endpoints);
    job.record.admission.fabric = Some(provider);
    Ok(())
}

async fn open_all(job: &Job, plan: &Plan, provider: &str) -> Result<Vec<Endpoint>> {
    let open = async |node: usize| {
        let usable = plan.nodes[node].addresses.iter().filter(|address| !address.is_host_local());
        let choice = Choice { provider: provider.into(), addresses: usable.map(|address| address.ip).collect() };
        Ok(job.call(node, OpenFabric { environment: environment(job), choice }).await?)
    };
    all_nodes(job.nodes().map(|node| job.name(node)), join_all(job.nodes().map(open)).await)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(lists: &[&str]) -> Option<String> {
        let lists = Vec::from_iter(lists.iter().map(|list| list.split_whitespace().map(String::from).collect()));
        choose(&lists).cloned()
    }

    #[test]
    fn auto_takes_the_best_adapter_that_all_nodes_have() {
        assert_eq!(chosen(&["tcp efa verbs", "verbs efa tcp"]).unwrap(), "efa");
        assert_eq!(chosen(&["efa verbs tcp", "verbs tcp"]).unwrap(), "verbs");
        assert_eq!(chosen(&["verbs tcp udp", "tcp udp"]), None);
        assert_eq!(chosen(&["verbs", ""]), None);
    }
}
