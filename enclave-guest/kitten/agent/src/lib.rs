//! The agent of a Kitten VM. A VM holds one static rank, so the agent is a library in it, and has no thread: it
//! works when the rank calls it. A VM serves one job, and is then powered off.

mod agent;
mod boot;
mod channel;
mod messages;
mod network;
#[cfg(feature = "owner")]
pub mod owner;
pub mod ranks;
pub mod self_test;

pub use agent::Agent;
pub use boot::MARK;
pub use messages::{Assignment, Output};
pub use network::{Endpoint, MailboxNetwork};
