//! The launcher pod of a Kubeflow MPIJob, as mpi-operator sets it up.

use std::net::ToSocketAddrs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::host::Host;
use crate::console::note;

/// The operator sets one of these, by the job's `mpiImplementation`.
const HOSTFILE_VARIABLES: [&str; 3] = ["OMPI_MCA_orte_default_hostfile", "HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE"];
/// A worker may have to wait for a node, and for its image.
const NAME_LIMIT: Duration = Duration::from_secs(600);
const PAUSE: Duration = Duration::from_secs(1);

pub(crate) fn is_launcher() -> bool {
    std::env::var_os("K_MPI_JOB_ROLE").is_some_and(|role| role == "launcher")
}

/// The file that lists the MPIJob's workers, if this is its launcher.
pub(crate) fn hostfile() -> Option<PathBuf> {
    HOSTFILE_VARIABLES.into_iter().find_map(std::env::var_os).filter(|_| is_launcher()).map(PathBuf::from)
}

/// The operator starts the launcher together with the workers, and a pod's name resolves only once the pod runs.
pub(crate) fn await_names(hosts: &[Host]) -> Result<()> {
    await_all(hosts, NAME_LIMIT, |name| (name, 0).to_socket_addrs().is_ok())
}

fn await_all(hosts: &[Host], limit: Duration, resolves: impl Fn(&str) -> bool) -> Result<()> {
    let began = Instant::now();
    for name in hosts.iter().map(|host| &host.host) {
        if resolves(name) {
            continue;
        }
        note(format_args!("waiting for the worker {name}, whose name does not resolve yet"));
        while !resolves(name) {
            ensure!(
                began.elapsed() < limit,
                "the name {name} has not resolved within {} s: `kubectl describe pod` says why that worker does not run",
                limit.as_secs()
            );
            std::thread::sleep(PAUSE);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_that_never_comes_is_named() {
        let hosts = ["up", "down"].map(|name| Host { host: name.into(), ..Host::default() });
        let error = await_all(&hosts, Duration::ZERO, |name| name == "up").unwrap_err();
        assert!(error.to_string().starts_with("the name down has not resolved"));
    }
}
