//! What a program links to reach its job's other ranks from a Kitten VM: streams of its own over the agent's frames or
//! over rings, and on those either MPICH with sectcp, or the bare link.

mod calls;
#[cfg(all(target_arch = "aarch64", target_feature = "crt-static"))]
mod clock;
mod frames;
mod job;
#[cfg(feature = "mpi")]
mod mpi;
mod network;
mod ranks;
mod ring;

pub use job::Job;
pub use ranks::Ranks;
