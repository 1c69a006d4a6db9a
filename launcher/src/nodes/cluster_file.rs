//! `cluster.toml`: the standing agents of one cluster.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use secmpi_glue::supervisor::{SupervisorClient, SupervisorError};
use serde::Deserialize;

use super::cluster_directory::ClusterDirectory;
use super::route::Route;
use super::target::Target;

const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClusterToml {
    #[serde(rename = "version")]
    _version: u32,
    /// The nodes have no programs, so every job stages its own.
    #[serde(default)]
    preload_binary: bool,
    #[serde(default)]
    node: Vec<NodeEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NodeEntry {
    name: String,
    /// Where the owner reaches the agent [default: the name, at the agent's usual port].
    agent: Option<String>,
    slots: Option<NonZeroU32>,
    #[serde(default)]
    addresses: Vec<IpAddr>,
}

#[derive(Clone)]
pub(super) struct ClusterFile {
    pub targets: Vec<Target>,
    pub lacks_programs: bool,
}

pub(super) fn read(directory: &Path) -> Result<ClusterFile> {
    let path = directory.join(ClusterDirectory::NODES);
    if !path.exists()
        && let Some(state) = ClusterDirectory::at(directory).local_supervisor()
        && SupervisorClient::connect_if_running(&state)?.is_none()
    {
        bail!("cluster {}: {}", directory.display(), SupervisorError::NotRunning);
    }
    parse(&secmpi_config::read_text(&path)?).with_context(|| format!("cannot use {}", path.display()))
}

fn parse(text: &str) -> Result<ClusterFile> {
    let file: ClusterToml = secmpi_config::versioned_toml(text, VERSION)?;
    ensure!(!file.node.is_empty(), "it has no [[node]]");
    let mut names = std::collections::HashSet::new();
    let target = |node: NodeEntry| {
        ensure!(names.insert(node.name.clone()), "it lists node {} twice", node.name);
        let route = Route::standing(node.agent.as_ref().unwrap_or(&node.name));
        Ok(Target {
            name: node.name,
            route,
            slots: node.slots.map(u32::from),
            max_slots: None,
            addresses: node.addresses,
        })
    };
    Ok(ClusterFile {
        targets: file.node.into_iter().map(target).collect::<Result<_>>()?,
        lacks_programs: file.preload_binary,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_is_at_the_nodes_name_and_usual_port_unless_stated() {
        let text = "version = 1\nnode = [{name='a'}, {name='b', agent='fd00::2'}, {name='c', agent='[::1]:9'}, {name='d', agent='x:9'}]";
        let addresses = parse(text).unwrap().targets.into_iter().map(|target| match target.route {
            Route::Standing { address } => address,
            other => panic!("{other:?}"),
        });
        assert_eq!(addresses.collect::<Vec<_>>(), ["a:7420", "[fd00::2]:7420", "[::1]:9", "x:9"]);
    }

    #[test]
    fn a_bad_file_is_refused_with_its_cause() {
        for (text, cause) in [
            ("node = [{name='a'}]", "version = 1"),
            ("version = 2\nnew = true", "upgrade secmpi"),
            ("version = 1", "no [[node]]"),
            ("version = 1\nnode = [{name='a'}, {name='a'}]", "node a twice"),
            ("version = 1\nnode = [{name='a', slot=2}]", "unknown field `slot`"),
            ("version = 1\nnode = [{name='a', slots=0}]", "nonzero"),
        ] {
            assert!(parse(text).err().unwrap().to_string().contains(cause), "{text}");
        }
    }
}
