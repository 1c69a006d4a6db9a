//! The agent that every kind of node runs. It feeds [`secmpi_node::Job`] from the owner's sessions, the other nodes'
//! links and a clock, and carries out its actions on a [`Platform`].
//!
//! All of it runs on one thread, within a `tokio::task::LocalSet`.
#![forbid(unsafe_code)]

mod actions;
mod agent;
mod input;
mod job;
mod listener;
mod log;
mod output;
mod owner;
mod peers;
mod platform;
mod strangers;
mod tasks;

pub use agent::Agent;
pub use input::Input;
pub use job::{Admission, Job};
pub use listener::{HANDSHAKE_LIMIT, Listener};
pub use log::AgentLog;
pub use peers::{admit_peer, watch_peer};
pub use platform::{Binding, Platform, refuse};
pub use tasks::spawn_logged;
