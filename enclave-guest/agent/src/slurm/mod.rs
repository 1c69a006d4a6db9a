//! The cluster's side of `secmpi run --slurm`: the gateway on the login node, the batch script that it submits, and
//! the host of each VM if the job runs in VMs.
//!
//! None of them holds a job's key or sees anything of it. All have the rights of the user who has logged in.

pub(crate) mod batch;
mod dependency;
pub(crate) mod gateway;
mod queue;
mod tasks;
mod variables;
mod vm_files;
pub(crate) mod vm_host;
