//! The messages between launcher, agent and rank, and their one framing.

pub mod control;
pub mod descriptors;
pub mod distribution;
pub mod fabric;
pub mod frame;
pub mod gateway;
pub mod launch;
pub mod liveness;
pub mod login;
pub mod mpirun_line;
pub mod names;
pub mod peer;
pub mod plan;
pub mod rank;
pub mod request;
pub mod routes;
pub mod sealed;
pub mod session;
pub mod slurm;
pub mod status;
pub mod stdio;
pub mod text;
pub mod vm_host;
pub mod volume;
