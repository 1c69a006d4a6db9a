//! The batch script of a submitted job. It starts an agent or a VM host on each node, and ends when they have ended.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::{Child, Stdio};

use anyhow::{Context, Result, bail, ensure};
use secmpi_proto::gateway::Task;
use secmpi_proto::slurm::{MAX_PARTS, VARIABLE_LINE, VARIABLES_END, step_on_nodes};

use super::variables::number_in;
use crate::runtime::ignore_the_programs_signals;

#[derive(clap::Args)]
pub(crate) struct BatchArgs {
    /// The submission's directory
    submission: PathBuf,
    /// Start `secmpi-agent vm-host` on each node, instead of `secmpi-agent session`
    #[arg(long)]
    vms: bool,
    /// For the process on each node
    #[arg(last = true)]
    node_arguments: Vec<String>,
}

pub(crate) fn run(args: BatchArgs) -> Result<()> {
    let task = Task { submission: args.submission.clone(), array_index: number_in("SLURM_ARRAY_TASK_ID")? };
    let log = File::options().append(true).create(true).open(task.log()).context("the job has been given up")?;
    rustix::stdio::dup2_stdout(&log)?;
    rustix::stdio::dup2_stderr(&log)?;

    match fs::create_dir(task.start_mark()) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            fs::create_dir_all(task.restart_mark())?;
            bail!("this job has run before, so it starts no agent");
        }
        made => made.context("cannot mark the job as started")?,
    }
    log_variables()?;

    let steps = parts()?.into_iter().map(|part| start_step(part, &args));
    let steps = steps.collect::<Result<Vec<_>>>()?;
    // The agents need the time between Slurm's `SIGTERM` and its `SIGKILL`, and the allocation ends with this process.
    ignore_the_programs_signals();
    let mut have_all_succeeded = true;
    for mut step in steps {
        have_all_succeeded &= step.wait()?.success();
    }
    ensure!(have_all_succeeded, "not every agent has ended well");
    Ok(())
}

/// The owner learns the hosts and their slots from these.
fn log_variables() -> io::Result<()> {
    let mut lines = String::new();
    for (name, value) in std::env::vars_os() {
        let (Some(name), Some(value)) = (name.to_str(), value.to_str()) else { continue };
        if name.starts_with("SLURM_") && name != "SLURM_JWT" && !value.contains('\n') {
            lines += &format!("{VARIABLE_LINE}{name}={value}\n");
        }
    }
    writeln!(io::stdout(), "{lines}{VARIABLES_END}")
}

/// The parts of a heterogeneous job. Any other job has one, without a number.
fn parts() -> Result<Vec<Option<usize>>> {
    let Some(size) = number_in("SLURM_HET_SIZE")? else { return Ok(vec![None]) };
    Ok((0..(size as usize).min(MAX_PARTS)).map(Some).collect())
}

fn start_step(part: Option<usize>, args: &BatchArgs) -> Result<Child> {
    let suffix = part.map(|part| format!("_HET_GROUP_{part}")).unwrap_or_default();
    let count = number_in(&format!("SLURM_JOB_NUM_NODES{suffix}"))?.context("this is no batch job of Slurm's")?;
    let mut srun = step_on_nodes(count as usize, part);
    // This environment is that of the login to the cluster, with the site's modules. It holds nothing of the owner's.
    srun.arg("--export=ALL").arg(std::env::current_exe()?);
    if args.vms {
        srun.arg("vm-host").arg(&args.submission);
        // A step is not told how much memory its allocation has.
        for (variable, option) in
            [("SLURM_MEM_PER_NODE", "--memory-per-node"), ("SLURM_MEM_PER_CPU", "--memory-per-cpu")]
        {
            srun.args(number_in(&format!("{variable}{suffix}"))?.map(|size| format!("{option}={size}")));
        }
    } else {
        srun.args(["session", "--announce"]);
    }
    srun.args(&args.node_arguments).stdin(Stdio::null()).spawn().context("cannot run srun")
}
