//! Volumes, as their owner sees them: keys, pins, locks, a job's [`Lease`], and the `secmpi volume` commands.

mod claim;
mod commands;
mod get;
mod known;
#[allow(dead_code, reason = "for `secmpi run --volume`")]
mod lease;
mod opened;
mod parallel;
mod path;
mod put;
mod show;

pub(crate) use commands::{Command, run};
#[allow(unused_imports, reason = "for `secmpi run --volume`")]
pub(crate) use lease::Lease;
