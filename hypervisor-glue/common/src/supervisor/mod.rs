//! The protocol between secmpi and a supervisor: the process that owns a cluster's nodes on one host.
//!
//! QEMU guests, Hafnium boards and local nodes each have a supervisor program, and all three are driven in the same way:
//!
//! 1. [`StartedSupervisor::spawn`] runs the program, with one end of a socket as its standard input.
//! 2. The program calls [`serve`], which starts the nodes and sends a first reply: the nodes, or why they did not start.
//! 3. A [`SupervisorClient`] sends requests. Each request and each reply is one line of JSON.
//! 4. The nodes end when that socket closes, so a command that is killed leaves nothing running. After
//!    [`StartedSupervisor::keep`] they stay, and later commands reach them by the socket in their state directory.
//!
//! A supervisor is not trusted. It stands where the host does.

mod client;
mod error;
mod framing;
mod messages;
mod server;
mod started;

pub use client::SupervisorClient;
pub use error::SupervisorError;
pub use messages::{CaptureSummary, NodeState, NodeStatus, Refusal};
pub use server::{Listen, Supervisor, serve};
pub use started::StartedSupervisor;
