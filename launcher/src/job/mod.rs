//! A job's life on the owner's machine. [`starting`] and [`returning`] hold the commands, and both hand the job to the
//! one state machine in [`driver`].

pub(crate) mod arguments;
mod attesting;
mod background;
mod delivery;
mod driver;
mod enrol;
mod follow;
mod input;
mod mpirun;
mod options;
mod placement;
mod plan;
mod reach;
mod record;
pub(crate) mod returning;
mod shares;
mod signals;
pub(crate) mod starting;
pub(crate) mod trial;
mod verdict;
mod volume;

pub(crate) use enrol::WITHOUT_NETWORK;
