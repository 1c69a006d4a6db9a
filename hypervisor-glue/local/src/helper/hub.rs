//! The supervisor of local nodes. It owns the bridge, and is the parent of every node.

use std::io::{self, PipeReader, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use secmpi_glue::Authority;
use secmpi_glue::supervisor::{CaptureSummary, NodeState, NodeStatus, Refusal, Supervisor};

use crate::capture::Capture;
use crate::{names, namespaces, network, node};

/// What a node tells the hub when it works. Anything else is the cause of its failure.
const READY: &str = "ready";

pub struct Hub {
    inits: Inits,
    authority: Option<Authority>,
    capture: Option<Capture>,
    start_time: Duration,
}

impl Hub {
    /// Returns when the nodes' links and TPMs work. The process must have only one thread.
    pub fn start(count: usize, tpm: bool, capture: Option<&Path>) -> Result<Self> {
        let began = Instant::now();
        namespaces::isolate_network()?;
        let authority = tpm.then(Authority::new).transpose()?;
        let mut inits = Inits(Vec::new());
        let outcomes = start_nodes(count, authority.as_ref(), &mut inits)?;
        // The capture has a thread, so it comes after the last fork.
        let capture = capture.map(Capture::start).transpose()?;
        for (index, outcome) in outcomes.into_iter().enumerate() {
            match io::read_to_string(outcome)?.as_str() {
                READY => {}
                "" => bail!("{} ended while it started", names::name(index)),
                cause => bail!("{}: {cause}", names::name(index)),
            }
        }
        Ok(Self { inits, authority, capture, start_time: began.elapsed() })
    }
}

impl Supervisor for Hub {
    fn nodes(&self) -> Vec<NodeStatus> {
        let status = |(index, init): (usize, &Pid)| NodeStatus {
            name: names::name(index),
            agent: None,
            address: names::address(index),
            state: NodeState::booted(init.as_raw_pid() as u32, self.start_time),
        };
        self.inits.0.iter().enumerate().map(status).collect()
    }

    fn reset(&mut self, _names: &[String]) -> Result<(), Refusal> {
        Err(Refusal::Unsupported("local nodes cannot be reset: each job has new ones".into()))
    }

    fn tpm_authority(&self) -> Option<Vec<u8>> {
        self.authority.as_ref().map(Authority::certificate)
    }

    fn stop(self) -> Result<Option<CaptureSummary>> {
        drop(self.inits);
        self.capture.map(Capture::finish).transpose()
    }
}

/// Forks the nodes, which set themselves up in parallel, and wires them. Each one's pipe yields its outcome.
fn start_nodes(count: usize, authority: Option<&Authority>, inits: &mut Inits) -> Result<Vec<PipeReader>> {
    let (wired, wiring) = io::pipe()?;
    let mut outcomes = Vec::new();
    for index in 0..count {
        let (outcome, mut tell) = io::pipe()?;
        let Some(pid) = namespaces::fork_node().context("cannot make a node's namespaces")? else {
            drop((wiring, outcomes));
            let result = node::set_up(index, count, authority, wired);
            let _ = tell.write_all(result.map_or_else(|error| format!("{error:#}"), |()| READY.into()).as_bytes());
            drop(tell);
            node::idle();
        };
        inits.0.push(pid);
        outcomes.push(outcome);
    }
    network::wire(&inits.0)?;
    Ok(outcomes)
}

/// The first process of each node. When it dies, the kernel kills the rest of the node.
struct Inits(Vec<Pid>);

impl Drop for Inits {
    fn drop(&mut self) {
        for &pid in &self.0 {
            let _ = kill_process(pid, Signal::KILL);
        }
        // A node lingers until its last zombie is reaped, and a container's first process may never do that.
        let deadline = Instant::now() + Duration::from_secs(5);
        for &pid in &self.0 {
            while matches!(waitpid(Some(pid), WaitOptions::NOHANG), Ok(None)) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
