//! A job's life, as state machines without I/O.
//!
//! [`Job`] is one node's part: it takes [`Event`]s and the time, and gives [`Action`]s. [`driver::Driver`] is the part
//! of one of the owner's commands. `tests/simulation` runs the two against each other over a faulty network.
#![forbid(unsafe_code)]

mod commands;
pub mod driver;
mod event;
mod job;
mod ledger;
pub mod output;
mod state;
pub mod verdict;

pub use commands::CommandId;
pub use event::{Action, Event, Membership, Observation};
pub use job::{Job, SIGNAL_SPREAD};
pub use ledger::{Pid, Place, RankEvent};
