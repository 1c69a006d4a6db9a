//! What the owner's command and the agent both know of Slurm: how to start agents in a step, and a batch script's log.

use std::process::Command;

/// Begins a line of a batch script's log that holds one of Slurm's variables, as `NAME=VALUE`.
pub const VARIABLE_LINE: &str = "secmpi-slurm ";
/// The line after the last variable.
pub const VARIABLES_END: &str = "secmpi-slurm-end";
/// Slurm's own limit on the parts of a heterogeneous job.
pub const MAX_PARTS: usize = 128;

/// How the variables begin that lead srun to the cluster and the job. It takes most others for options, which are meant
/// for the user's own steps and would narrow ours or redirect its streams.
const KEPT: [&str; 9] = [
    "SLURM_JOB_ID",
    "SLURM_HET_SIZE",
    "SLURM_CONF",
    "SLURM_CLUSTERS",
    "SLURM_CLUSTER_NAME",
    "SLURM_WORKING_CLUSTER",
    "SLURM_JWT",
    "SLURM_SACK",
    "SLURM_SPANK",
];

/// A command that, given a program and its arguments, runs it once on each of `count` nodes, with all of the
/// allocation's share of each. `part` is the part of a heterogeneous job.
pub fn step_on_nodes(count: usize, part: Option<usize>) -> Command {
    let mut srun = Command::new("srun");
    srun.args([format!("--nodes={count}"), format!("--ntasks={count}")])
        .args(["--ntasks-per-node=1", "--overlap", "--whole", "--cpu-bind=none", "--mpi=none"])
        // One node's end must not take the others' results with it.
        .args(["--no-kill", "--kill-on-bad-exit=0", "--wait=0"])
        .args(["--job-name=secmpi-agent", "--quiet"])
        .args(part.map(|part| format!("--het-group={part}")));
    for (name, _) in std::env::vars_os() {
        let begins = |start: &&str| name.as_encoded_bytes().starts_with(start.as_bytes());
        if ["SLURM_", "SLURMD_", "SRUN_"].iter().any(begins) && !KEPT.iter().any(begins) {
            srun.env_remove(name);
        }
    }
    srun
}

/// The same on these hosts, without this process's environment.
pub fn step(hosts: &[String], part: Option<usize>) -> Command {
    let mut srun = step_on_nodes(hosts.len(), part);
    // Slurm sends the environment in clear. The job's own follows over the attested channel.
    srun.arg("--export=PATH,LD_LIBRARY_PATH,HOME").arg(format!("--nodelist={}", hosts.join(",")));
    srun
}

/// A [`step`] on one host within the Slurm job of this ID, whichever allocation this process is in. Its standard streams
/// carry any bytes. Without an ID, srun would queue a new job. With one it never does, and fails if that job has ended.
pub fn step_within(job: &str, host: &str) -> Command {
    let mut srun = step(&[host.to_owned()], None);
    srun.arg(format!("--jobid={job}")).arg("--unbuffered");
    let own_allocation = |name: &str| name.starts_with("SLURM_JOB_ID") || name == "SLURM_HET_SIZE";
    for (name, _) in std::env::vars_os().filter(|(name, _)| own_allocation(&name.to_string_lossy())) {
        srun.env_remove(name);
    }
    srun
}
