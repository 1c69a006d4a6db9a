//! What a job has on a Linux node: a sandbox, processes, a private network and perhaps a volume.

pub(crate) mod carrier;
mod carrier_process;
pub(crate) mod daemons;
pub(crate) mod deputy;
pub(crate) mod exec;
pub(crate) mod files;
mod gpus;
mod guard_events;
pub(crate) mod host_link;
pub(crate) mod join;
mod member;
mod mounted;
mod names;
pub(crate) mod peers;
pub(crate) mod plan_copy;
pub(crate) mod program;
mod ranks;
pub(crate) mod remote_shell;
pub(crate) mod seal;
mod setup;
mod state;
mod stdin;
pub(crate) mod sync;
mod terminal;
mod traffic;
pub(crate) mod volume;
mod volume_process;
mod ways_out;
mod workplace;

pub(crate) use state::{Job, Resources};
