//! Whether the nodes that a cloud has started can run a job, and what is kept of them if they cannot.

use std::fs;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use secmpi_proto::control::AGENT_PORT;

use super::directory::Directory;
use super::provider::{Cloud, Instance};
use super::tool::printable;
use crate::{console, doctor};

/// The directory of the nodes' consoles, and the file of their evidence, in the cluster's directory.
const CONSOLES: &str = "consoles";
const REPORT: &str = "report.json";
const CONSOLE_LINES: usize = 15;
const PAUSE: Duration = Duration::from_secs(2);

pub(super) struct StartedNodes<'a> {
    pub cloud: &'a dyn Cloud,
    pub nodes: &'a [Instance],
    pub directory: &'a Directory,
}

impl StartedNodes<'_> {
    /// Waits until every agent listens. An error ends with the console of the first that does not.
    pub fn await_agents(&self, limit: Duration) -> Result<()> {
        console::note("waiting for the agents");
        let deadline = Instant::now() + limit;
        let Some(silent) = self.nodes.iter().position(|node| !listens_by(node, deadline)) else { return Ok(()) };
        let consoles = self.save_consoles();
        let lines: Vec<&str> = consoles[silent].lines().filter(|line| !line.is_empty()).collect();
        let last_lines = lines[lines.len().saturating_sub(CONSOLE_LINES)..].join("\n");
        let Instance { id, public, .. } = &self.nodes[silent];
        bail!(
            "no agent answers on {id} at {public}: check that --allow holds the address from which you connect. The \
             last lines of its console are:\n{last_lines}"
        )
    }

    /// Attests every node by the cluster's policy, and runs a small MPI job in every slot.
    pub fn run_first_job(&self) -> Result<()> {
        console::note("attesting the nodes, and running a small job on them");
        let outcome = doctor::check_cluster(&self.directory.path, &self.directory.path.join(REPORT));
        if outcome.is_err() {
            self.save_consoles();
        }
        outcome
    }

    /// Returns each node's console, or in its place why it cannot be read.
    fn save_consoles(&self) -> Vec<String> {
        let read = |node| match self.cloud.console(node) {
            Ok(text) => printable(&text),
            Err(error) => format!("the console cannot be read: {error:#}"),
        };
        let consoles: Vec<String> = self.nodes.iter().map(read).collect();
        let place = self.directory.path.join(CONSOLES);
        let write = |(index, text)| fs::write(place.join(format!("node{index}.log")), text);
        match fs::create_dir_all(&place).and_then(|()| consoles.iter().enumerate().try_for_each(write)) {
            Ok(()) => console::note(format_args!("the nodes' consoles are in {}", place.display())),
            Err(error) => console::note(format_args!("cannot save the consoles in {}: {error}", place.display())),
        }
        consoles
    }
}

fn listens_by(node: &Instance, deadline: Instant) -> bool {
    while TcpStream::connect_timeout(&(node.public, AGENT_PORT).into(), PAUSE).is_err() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(PAUSE);
    }
    true
}
