//! The cluster's side of `secmpi run --slurm`: the gateway on the login node, and the batch script that it submits.
//!
//! Neither holds a key or sees anything of a job. Both have the rights of the user who has logged in.

pub(crate) mod batch;
pub(crate) mod gateway;
mod queue;
mod tasks;
