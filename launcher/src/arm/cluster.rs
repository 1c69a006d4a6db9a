//! The directory of an Arm cluster. To a job it is one of standing agents; all else is below `arm/`.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use secmpi_hafnium::{Control, Node, VmState};

use crate::console;

const STATE: &str = "arm";
const NODES: &str = "cluster.toml";
const DESCRIPTION: &str = "node.toml";
const POLICY: &str = "policy.toml";
const CONSOLE: &str = "console.log";
const LAST_LINES: usize = 12;

pub(crate) struct Cluster {
    pub(super) path: PathBuf,
    pub(super) control: Control,
}

impl Cluster {
    fn named(path: &Path) -> Self {
        Self { path: path.into(), control: Control(path.join(STATE)) }
    }

    pub(crate) fn at(path: &Path) -> Option<Self> {
        Some(Self::named(path))
            .filter(|cluster| cluster.control.0.join(NODES).exists() || cluster.control.machine(1).exists())
    }

    pub(super) fn create(path: &Path) -> Result<Self> {
        fs::create_dir_all(path).context("cannot create the directory")?;
        for name in [STATE, NODES, POLICY] {
            let is_free = path.join(name).symlink_metadata().is_err();
            ensure!(is_free, "it has {name} already: end its cluster with `secmpi vm down`, or name another directory");
        }
        DirBuilder::new().mode(0o700).create(path.join(STATE))?;
        Ok(Self::named(path))
    }

    pub(super) fn write(&self, policy: &str, vms: &[VmState]) -> Result<()> {
        fs::write(self.control.0.join(POLICY), policy)?;
        let table = |VmState { name, agent, address, .. }: &VmState| {
            format!("\n[[node]]\nname = \"{name}\"\nagent = \"{agent}\"\nslots = 1\naddresses = [\"{address}\"]\n")
        };
        let tables: String = vms.iter().map(table).collect();
        fs::write(self.control.0.join(NODES), format!("version = 1\npreload_binary = true\n{tables}"))?;
        Ok([POLICY, NODES].iter().try_for_each(|name| symlink(Path::new(STATE).join(name), self.path.join(name)))?)
    }

    /// Removes the cluster, even if its files are damaged.
    pub(crate) fn take_down(&self) -> Result<()> {
        self.control.stop()?;
        for link in [POLICY, NODES].map(|name| self.path.join(name)) {
            if link.read_link().is_ok_and(|target| target.starts_with(STATE)) {
                fs::remove_file(link)?;
            }
        }
        Ok(fs::remove_dir_all(&self.control.0)?)
    }

    /// Keeps the consoles beside what `take_down` removes, and shows how the first ends.
    pub(super) fn keep_consoles(&self, nodes: u16) {
        for node in 1..=nodes {
            let kept = self.path.join(format!("node{node}-{CONSOLE}"));
            if fs::copy(self.control.machine(node).join(CONSOLE), &kept).is_ok() {
                let text = String::from_utf8_lossy(&fs::read(&kept).unwrap_or_default()).into_owned();
                let lines = Vec::from_iter(text.lines().map(|line| line.trim_end().replace(char::is_control, " ")));
                let last = &lines[lines.len().saturating_sub(if node == 1 { LAST_LINES } else { 0 })..];
                let last: String = last.iter().map(|line| format!("\n  {line}")).collect();
                console::note(format_args!("node{node}'s console is kept in {}{last}", kept.display()));
            }
        }
    }

    pub(crate) fn listing(&self, json: bool) -> Result<String> {
        if self.control.0.join(DESCRIPTION).exists() {
            return self.listing_of_first_format(json);
        }
        let line = |VmState { name, agent, stopped, .. }: VmState| match stopped {
            Some(cause) => format!("{name}: stopped: {cause}\n"),
            None => format!("{name}: up, at {agent}\n"),
        };
        let states = self.control.states()?;
        Ok(if json { serde_json::to_string_pretty(&states)? } else { states.into_iter().map(line).collect() })
    }

    /// Such a cluster stores a count and a description of its nodes, which are off.
    fn listing_of_first_format(&self, json: bool) -> Result<String> {
        #[derive(serde::Deserialize)]
        struct Count {
            nodes: u8,
        }
        let text = |name| secmpi_config::read_text(&self.control.0.join(name));
        let Count { nodes } = secmpi_config::versioned_toml(&text(NODES)?, 1)?;
        let node = Node::parse(&text(DESCRIPTION)?)?;
        let names =
            (1..=nodes).flat_map(|number| node.partitions().iter().map(move |vm| format!("node{number}/{}", vm.name)));
        Ok(if json {
            format!("{:#}", serde_json::Value::from_iter(names.map(|name| serde_json::json!({ "name": name }))))
        } else {
            names.map(|name| format!("{name}: off, until `secmpi vm down` and `secmpi vm up`\n")).collect()
        })
    }

    /// Why VMs have stopped, a line each.
    pub(crate) fn troubles(&self) -> Vec<String> {
        let states = match self.control.states() {
            Ok(states) => states,
            Err(error) => return vec![format!("cluster {}: {error}", self.path.display())],
        };
        let stopped =
            states.iter().filter_map(|vm| Some((vm.name.as_str(), format!("stopped: {}", vm.stopped.as_ref()?))));
        console::by_message(stopped)
    }
}
