//! The directory of an Arm cluster: the user's two binaries, the nodes' description, the policy, and each node's TPM.

use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use secmpi_attest::{Policy, versioned_toml};
use secmpi_hafnium::{Machine, Node};
use secmpi_stream::Address;
use secmpi_wire::Assurance;
use serde::Deserialize;

const VERSION: u32 = 1;
/// Everything is below this, so that `vm down` removes nothing of the user's.
const STATE: &str = "arm";
const SUMMARY: &str = "cluster.toml";
const DESCRIPTION: &str = "node.toml";
const POLICY: &str = "policy.toml";
const HAFNIUM: &str = "hafnium.bin";
const KITTEN: &str = "kitten.bin";

#[derive(Deserialize)]
struct Summary {
    #[serde(default)]
    nodes: u8,
}

/// A cluster that no other secmpi uses while this lives.
pub(crate) struct Cluster {
    state: PathBuf,
    pub(super) nodes: u16,
    pub(super) node: Node,
    _lock: File,
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn lock(directory: &Path) -> Result<File> {
    let lock = File::open(directory)?;
    ensure!(lock.try_lock().is_ok(), "another secmpi is using this cluster, which runs one job at a time");
    Ok(lock)
}

impl Cluster {
    pub(crate) fn is_at(directory: &Path) -> bool {
        directory.join(STATE).join(SUMMARY).exists()
    }

    pub(super) fn create(
        directory: &Path,
        hafnium: &Path,
        kitten: &Path,
        description: &str,
        nodes: u8,
    ) -> Result<Self> {
        let node = Node::parse(description).context("the node's description is not valid")?;
        let (hafnium_image, kitten_image) = (read(hafnium)?, read(kitten)?);
        secmpi_hafnium::check_hafnium(&hafnium_image).with_context(|| hafnium.display().to_string())?;
        secmpi_hafnium::check_kitten(&kitten_image).with_context(|| kitten.display().to_string())?;

        fs::create_dir_all(directory).context("cannot create the directory")?;
        let (_lock, state) = (lock(directory)?, directory.join(STATE));
        let taken = state.exists() || directory.join(SUMMARY).exists();
        ensure!(!taken, "it holds a cluster already: end that with `secmpi vm down`, or name another directory");
        fs::DirBuilder::new().mode(0o700).create(&state)?;
        let cluster = Self { state, nodes: nodes.into(), node, _lock };
        let summary = format!("version = {VERSION}\nnodes = {nodes}\n");
        let files: [(_, &[u8]); _] = [
            (SUMMARY, summary.as_bytes()),
            (DESCRIPTION, description.as_bytes()),
            (HAFNIUM, &hafnium_image),
            (KITTEN, &kitten_image),
        ];
        match cluster.fill(&files) {
            Ok(()) => Ok(cluster),
            Err(error) => cluster.remove().and(Err(error)),
        }
    }

    fn fill(&self, files: &[(&str, &[u8])]) -> Result<()> {
        files.iter().try_for_each(|(name, data)| fs::write(self.state.join(name), data))?;
        let mut policy = Policy::builtin(Assurance::Simulated);
        for node in 1..=self.nodes {
            policy.trust_simulated_arm_node(&Machine::provision(&self.machine(node))?);
        }
        Ok(fs::write(self.policy(), policy.to_toml())?)
    }

    pub(crate) fn open(directory: &Path) -> Result<Self> {
        let (_lock, state) = (lock(directory)?, directory.join(STATE));
        let text = |name| anyhow::Ok(String::from_utf8(read(&state.join(name))?)?);
        let Summary { nodes } = versioned_toml(&text(SUMMARY)?, VERSION).context("cannot use its cluster.toml")?;
        ensure!(nodes > 0, "its cluster.toml lists no nodes");
        let node = Node::parse(&text(DESCRIPTION)?).context("its node.toml is not valid")?;
        Ok(Self { state, nodes: nodes.into(), node, _lock })
    }

    /// Removes the cluster, even if its files are damaged.
    pub(crate) fn take_down(directory: &Path) -> Result<()> {
        let _lock = lock(directory)?;
        Ok(fs::remove_dir_all(directory.join(STATE))?)
    }

    pub(super) fn remove(self) -> Result<()> {
        Ok(fs::remove_dir_all(&self.state)?)
    }

    pub(crate) fn listing(&self, json: bool) -> String {
        let names = self.vms().into_iter().map(|(name, _)| name);
        if json {
            format!("{:#}", serde_json::Value::from_iter(names.map(|name| serde_json::json!({ "name": name }))))
        } else {
            names.map(|name| format!("{name}: off until a job starts\n")).collect()
        }
    }

    /// Every VM with its name, in the order in which ranks fill them.
    pub(super) fn vms(&self) -> Vec<(String, Address)> {
        let of_node = |node| {
            let vms = (0..).zip(self.node.partitions());
            vms.map(move |(vm, partition)| (format!("node{node}/{}", partition.name), Address { node, vm }))
        };
        (1..=self.nodes).flat_map(of_node).collect()
    }

    pub(super) fn machine(&self, node: u16) -> PathBuf {
        self.state.join(format!("node{node}"))
    }

    pub(super) fn policy(&self) -> PathBuf {
        self.state.join(POLICY)
    }

    /// Hafnium and Kitten.
    pub(super) fn binaries(&self) -> Result<(Vec<u8>, Vec<u8>)> {
        Ok((read(&self.state.join(HAFNIUM))?, read(&self.state.join(KITTEN))?))
    }
}
