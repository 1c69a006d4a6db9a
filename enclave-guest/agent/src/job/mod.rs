//! One job on one node, from its claim until it is erased.

mod daemons;
mod deputy;
pub(crate) mod files;
mod input;
pub(crate) mod join;
mod ledger;
mod life;
mod member;
mod mounted;
mod names;
pub(crate) mod peers;
pub(crate) mod program;
mod ranks;
mod running;
mod setup;
mod state;
mod traffic;
pub(crate) mod volume;
mod ways_out;
mod workplace;

pub(crate) use state::Job;
