//! Volumes, as their owner sees them: keys, pins, locks, a job's [`Lease`], and the `secmpi volume` commands.

mod claim;
mod commands;
mod get;
mod interrupt;
mod known;
mod lease;
mod opened;
mod parallel;
mod path;
mod prune;
mod put;
mod show;

pub(crate) use commands::{Command, run};
pub(crate) use lease::Lease;
