//! Volumes, as their owner sees them: keys, pins, locks, a job's [`Lease`], and the `secmpi volume` commands.

mod claim;
mod commands;
mod get;
mod interrupt;
mod known;
mod lease;
mod merge;
mod opened;
mod options;
mod parallel;
mod path;
mod prune;
mod put;
mod show;
mod stage;

pub(crate) use claim::{Locked, random_pause};
pub(crate) use commands::{Command, run};
pub(crate) use lease::Lease;
pub(crate) use options::JobOptions;
pub(crate) use stage::Staging;
