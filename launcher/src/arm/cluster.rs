//! The directory of an Arm cluster. To a job it is one of standing agents; all else is below `arm/`.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use secmpi_glue::supervisor::{NodeStatus, SupervisorClient};

use super::earlier;
use super::listing::{self, ListedVm};
use crate::console;
use crate::nodes::ClusterDirectory;

const STATE: &str = ClusterDirectory::BOARD_STATE;
const NODES: &str = ClusterDirectory::NODES;
const POLICY: &str = ClusterDirectory::POLICY;
const CONSOLE: &str = "console.log";

pub(crate) struct ArmCluster {
    path: PathBuf,
    /// Where the supervisor runs. It holds the boards' files, and the real `cluster.toml` and `policy.toml`.
    pub(super) state: PathBuf,
}

impl ArmCluster {
    fn named(path: &Path) -> Self {
        Self { path: path.into(), state: ClusterDirectory::at(path).board_state() }
    }

    /// Gives `None` unless the directory holds an Arm cluster.
    pub(crate) fn at(path: &Path) -> Option<Self> {
        ClusterDirectory::at(path).has_boards().then(|| Self::named(path))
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

    pub(super) fn board(&self, node: u16) -> PathBuf {
        secmpi_hafnium::board_directory(&self.state, node)
    }

    pub(super) fn supervisor(&self) -> Result<SupervisorClient> {
        Ok(SupervisorClient::connect(&self.state)?)
    }

    pub(super) fn write(&self, policy: &str, vms: &[NodeStatus]) -> Result<()> {
        let mut nodes = "version = 1\npreload_binary = true\n".to_owned();
        for NodeStatus { name, agent, address, .. } in vms {
            let agent = agent.with_context(|| format!("the agent of {name} has no port"))?;
            nodes += &format!("\n[[node]]\nname = \"{name}\"\nagent = \"{agent}\"\n");
            nodes += &format!("slots = 1\naddresses = [\"{address}\"]\n");
        }
        for (name, text) in [(POLICY, policy), (NODES, &nodes)] {
            fs::write(self.state.join(name), text)?;
            symlink(Path::new(STATE).join(name), self.path.join(name))?;
        }
        Ok(())
    }

    /// Removes the cluster, even if its files are damaged.
    pub(crate) fn take_down(&self) -> Result<()> {
        if let Some(mut supervisor) = SupervisorClient::connect_if_running(&self.state)? {
            supervisor.down()?;
        }
        earlier::stop(&self.state)?;
        for link in [POLICY, NODES].map(|name| self.path.join(name)) {
            if link.read_link().is_ok_and(|target| target.starts_with(STATE)) {
                fs::remove_file(link)?;
            }
        }
        Ok(fs::remove_dir_all(&self.state)?)
    }

    /// Keeps the consoles beside what `take_down` removes, and shows the last `shown_lines` of the first.
    pub(super) fn keep_consoles(&self, nodes: u16, shown_lines: usize) {
        for node in 1..=nodes {
            let kept = self.path.join(format!("node{node}-{CONSOLE}"));
            if fs::copy(self.board(node).join(CONSOLE), &kept).is_ok() {
                // A console that is too large to read is only named.
                let bytes = secmpi_config::files::read(&kept).unwrap_or_default();
                let text = String::from_utf8_lossy(&bytes);
                let lines = Vec::from_iter(text.lines().map(|line| line.trim_end().replace(char::is_control, " ")));
                let last = &lines[lines.len().saturating_sub(if node == 1 { shown_lines } else { 0 })..];
                let last: String = last.iter().map(|line| format!("\n  {line}")).collect();
                console::note(format_args!("node{node}'s console is kept in {}{last}", kept.display()));
            }
        }
    }

    pub(crate) fn listing(&self, json: bool) -> Result<String> {
        let vms = match earlier::vms(&self.state)? {
            Some(vms) => vms,
            None => self.supervisor()?.nodes()?.into_iter().map(ListedVm::from).collect(),
        };
        listing::render(&vms, json)
    }
}
