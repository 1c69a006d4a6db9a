//! A job on the owner's machine. [`commands`] holds what the user can ask for. The commands that see a job to its end
//! carry out the steps of [`secmpi_node::driver::Driver`], which makes every decision.

pub(crate) mod arguments;
mod attesting;
mod background;
pub(crate) mod commands;
mod credentials;
mod delivery;
mod distribution;
mod driver;
mod enrol;
mod fabric;
mod follow;
mod input;
mod launch;
mod lookup;
mod mpirun;
mod options;
mod output;
mod placement;
mod plan;
mod reach;
mod record;
mod reports;
mod returning;
mod sealed;
mod sealing;
mod shares;
mod signals;
mod submission;
mod summary;
pub(crate) mod trial;
mod vm_hosts;
mod volume;

pub(crate) use enrol::WITHOUT_NETWORK;
