//! Letting a node that lacks the agent copy it from one that has been admitted, so that the owner sends it once.
//!
//! Such a node has only a shell, so the files travel in clear. They are public. Their hashes come from the owner, over
//! the login, and the shell checks them before anything runs: it trusts neither the other node nor the network.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use anyhow::{Context, Result};
use secmpi_proto::login::{NODE_FILES, ticket_for_files};
use secmpi_proto::plan::Facts;
use secmpi_proto::routes;
use secmpi_stage::sources::{Lease, Sources};
use secmpi_wire::{JobId, sha256};

use crate::install;

/// Each that leads nowhere costs the node two seconds.
const MOST_ADDRESSES: usize = 3;

#[derive(Clone, Default)]
pub(super) struct AgentSources {
    sources: Sources<Source>,
    /// By name, the nodes that have asked for the agent and are not yet admitted.
    leases: Arc<Mutex<HashMap<String, Lease<Source>>>>,
}

#[derive(Clone, PartialEq)]
struct Source {
    ticket: String,
    port: u16,
    addresses: Vec<IpAddr>,
}

impl AgentSources {
    /// Answers the node `name`, which asks for the agent. It gets this line, or if there is none, the agent itself.
    pub async fn offer(&self, name: &str) -> Result<Option<String>> {
        if let Some(lease) = self.leases().get_mut(name) {
            tracing::debug!(node = name, "the node could not copy the agent from another");
            lease.retire();
            return Ok(None);
        }
        let lease = self.sources.take().await;
        let source = lease.source().cloned();
        self.leases().insert(name.into(), lease);
        let Some(Source { ticket, port, addresses }) = source else { return Ok(None) };
        let addresses: String = addresses.iter().map(|address| format!(" {address}")).collect();
        Ok(Some(format!("from {port} {ticket} {}{addresses}\n", sizes_and_hashes()?)))
    }

    /// Must follow each attempt to admit a node, with its facts if it was admitted. Others may be waiting for it.
    pub fn settle(&self, name: &str, job: JobId, admitted: Option<&Facts>) {
        if let Some(facts) = admitted {
            let mut addresses = routes::candidates(&[], &facts.addresses);
            addresses.truncate(MOST_ADDRESSES);
            self.sources.add(Source { ticket: ticket_for_files(job), port: facts.port, addresses });
        }
        self.leases().remove(name);
    }

    fn leases(&self) -> MutexGuard<'_, HashMap<String, Lease<Source>>> {
        self.leases.lock().expect("nothing panics while it holds the leases")
    }
}

/// The size and the SHA-256 of each of the node's files, as words.
fn sizes_and_hashes() -> Result<&'static str> {
    static WORDS: OnceLock<String> = OnceLock::new();
    if let Some(words) = WORDS.get() {
        return Ok(words);
    }
    let mut words = Vec::new();
    for file in NODE_FILES {
        let bytes = std::fs::read(install::find(file)?).context("cannot read secmpi's own files")?;
        words.push(format!("{} {}", bytes.len(), hex::encode(sha256(&bytes))));
    }
    Ok(WORDS.get_or_init(|| words.join(" ")))
}
