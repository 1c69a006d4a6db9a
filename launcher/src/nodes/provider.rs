//! Where a job's nodes come from. This is all that the job driver knows of them, beside their routes.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use secmpi_wire::JobId;

use super::supervisors::Supervisors;
use super::vm_host::VmHost;
use crate::console;

/// How long a failed job waits for supervisors to tell what became of their nodes.
const EXPLANATION_LIMIT: Duration = Duration::from_secs(15);

#[derive(Debug)]
pub(crate) enum Provider {
    /// Hosts on which a login starts an agent for the job.
    Ssh,
    /// The hosts of a Slurm allocation, on which a step starts the agents.
    Slurm,
    /// The hosts of an allocation that the owner has submitted for the job of this ID.
    Submitted {
        job: JobId,
        /// Slurm's, which the program would have under `sbatch`.
        variables: BTreeMap<String, String>,
        /// One for each node, if the job runs in VMs.
        vm_hosts: Vec<VmHost>,
    },
    /// Simulated nodes on this machine, made for the job. They end when this is dropped.
    Local(secmpi_local::Cluster),
    /// The standing agents of a cluster directory, which a cloud or their operator runs.
    Standing,
    /// The standing agents of this cluster directory, in VMs whose supervisors know why one has stopped.
    Supervised(PathBuf),
    /// Some of the nodes of another provider, which keeps them running.
    Subset,
}

impl Provider {
    /// A submitted job has had its ID since it was queued.
    pub fn new_job_id(&self) -> JobId {
        match self {
            Self::Submitted { job, .. } => *job,
            _ => JobId::random(),
        }
    }

    /// What a submitted job adds to the owner's environment. `None` for any other job.
    pub fn batch_variables(&self) -> Option<&BTreeMap<String, String>> {
        match self {
            Self::Submitted { variables, .. } => Some(variables),
            _ => None,
        }
    }

    /// The hosts of a submitted job's VMs. Any other job has none.
    pub fn vm_hosts(&self) -> &[VmHost] {
        match self {
            Self::Submitted { vm_hosts, .. } => vm_hosts,
            _ => &[],
        }
    }

    /// A descriptor that each agent must inherit, if the nodes would otherwise end with this process.
    pub fn lifeline(&self) -> Result<Option<Arc<OwnedFd>>> {
        match self {
            Self::Local(cluster) => Ok(Some(Arc::new(cluster.lifeline()?))),
            _ => Ok(None),
        }
    }

    /// The absolute path of the cluster directory whose supervisors can tell that a node has stopped.
    pub fn supervised_by(&self) -> Result<Option<PathBuf>> {
        let Self::Supervised(directory) = self else { return Ok(None) };
        Ok(Some(std::path::absolute(directory)?))
    }

    /// After a job has failed: why nodes have stopped, a line each. It is the hosts' word, and proves nothing.
    ///
    /// This runs an async runtime of its own, so it cannot be called from within one.
    pub fn stopped_nodes(&self) -> Vec<String> {
        let Self::Supervised(directory) = self else { return Vec::new() };
        let asked = async { tokio::time::timeout(EXPLANATION_LIMIT, Supervisors::of(directory).troubles()).await? };
        console::block_on(asked).unwrap_or_else(|error| {
            tracing::debug!("cannot ask the supervisors of {}: {error:#}", directory.display());
            Vec::new()
        })
    }

    /// Gives the nodes up. Those made for the job end now, or with their agents if these keep the job.
    pub fn release(self, is_job_kept: bool) -> Result<()> {
        let Self::Local(cluster) = self else { return Ok(()) };
        if is_job_kept {
            cluster.leave();
            return Ok(());
        }
        if let Some(capture) = cluster.stop()? {
            console::note(format_args!("captured {}", console::counted(capture.packets as usize, "packet")));
            if capture.dropped > 0 {
                console::note(format_args!(
                    "warning: the capture is incomplete: it missed {}",
                    console::counted(capture.dropped as usize, "packet")
                ));
            }
        }
        Ok(())
    }
}
