//! The nodes of a submitted job, as the log of its batch script names them.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};
use secmpi_proto::login::{Announcement, FAILED};
use secmpi_proto::plan::MAX_NODES;
use secmpi_proto::slurm::{VARIABLE_LINE, VARIABLES_END};

use super::allocation::Allocation;
use super::route::Route;
use super::target::Target;
use super::vm_host::VmHost;
use crate::hosts;

pub(crate) struct StartedAllocation {
    pub targets: Vec<Target>,
    /// Slurm's, as the batch script has them.
    pub variables: BTreeMap<String, String>,
    /// One for each target, once VMs have taken the place of the nodes.
    pub vm_hosts: Vec<VmHost>,
}

/// `None` until every node's agent has said where it listens.
pub(crate) fn read(allocation: &Allocation, log: &str) -> Result<Option<StartedAllocation>> {
    // The last line may still be on its way.
    let lines = Vec::from_iter(log.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')));
    ensure!(!lines.contains(&FAILED), "secmpi has failed on a node of the allocation, so the job cannot start");
    let Some(end) = lines.iter().position(|line| *line == VARIABLES_END) else { return Ok(None) };
    let variable = |line: &&str| {
        let (name, value) = line.strip_prefix(VARIABLE_LINE)?.split_once('=')?;
        // The log is the cluster's word, so it gets no say in any other variable of the job's.
        name.starts_with("SLURM_").then(|| (name.to_owned(), value.to_owned()))
    };
    let variables: BTreeMap<_, _> = lines[..end].iter().filter_map(variable).collect();
    let announcements = lines[end..].iter().filter_map(|line| Announcement::parse(line));
    let mut announcements: HashMap<_, _> = announcements.map(|found| (found.node.clone(), found)).collect();

    let allocated = hosts::of_batch_script(&variables)?;
    ensure!(!allocated.is_empty(), "the batch script's log names no node");
    ensure!(allocated.len() <= MAX_NODES, "a job has at most {MAX_NODES} nodes, not {}", allocated.len());
    let mut targets = Vec::new();
    for (host, slurm_job) in allocated {
        let Some(Announcement { key, addresses, .. }) = announcements.remove(&host.host) else { return Ok(None) };
        let route = Route::Submitted {
            allocation: Box::new(allocation.clone()),
            slurm_job: slurm_job.context("the batch script's log lacks the Slurm job's ID")?,
            host: host.host.clone(),
            key,
            addresses,
            is_vm: false,
        };
        targets.push(Target { name: host.host, route, slots: host.slots, max_slots: None, addresses: Vec::new() });
    }
    Ok(Some(StartedAllocation { targets, variables, vm_hosts: Vec::new() }))
}

#[cfg(test)]
mod tests {
    use secmpi_proto::gateway::Task;
    use secmpi_wire::PublicKey;

    use super::*;
    use crate::nodes::gateway::Gateway;

    fn read_log(log: &str) -> Result<Option<StartedAllocation>> {
        let task = Task { submission: "/s".into(), array_index: None };
        read(&Allocation { gateway: Gateway::new("login", None, None).unwrap(), task }, log)
    }

    #[test]
    fn the_nodes_are_known_once_all_have_spoken_and_the_log_sets_only_slurms_variables() {
        let variables = ["SLURM_JOB_ID=7", "SLURM_JOB_NODELIST=n[1-2]", "SLURM_TASKS_PER_NODE=3,1", "LD_PRELOAD=/x"];
        let mut log = variables.map(|variable| format!("{VARIABLE_LINE}{variable}\n")).concat() + VARIABLES_END;
        for node in ["n2", "n1"] {
            log += &format!("\nsecmpi-agent at {node} {} 10.0.0.1:7420", PublicKey([1; 32]));
            assert!(read_log(&log).unwrap().is_none());
        }
        let started = read_log(&(log.clone() + "\n")).unwrap().unwrap();
        let nodes = Vec::from_iter(started.targets.iter().map(|target| (target.name.as_str(), target.slots)));
        assert_eq!(nodes, [("n1", Some(3)), ("n2", Some(1))]);
        assert!(!started.variables.contains_key("LD_PRELOAD"));
        assert!(read_log(&format!("{log}\n{FAILED}\n")).is_err());
    }
}
