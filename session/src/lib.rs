//! Sessions between an owner and an agent, or between two agents.
//!
//! A session is a [`Pipe`] of messages that outlasts the TLS connections that carry it. Each end keeps what it sent
//! until the other has consumed it. When a [`Carrier`] breaks or falls silent, the client makes another, with a full
//! handshake, and both ends go on where the other left off. A [`Connection`] puts many streams on a pipe.

mod buffered;
mod carrier;
mod client;
mod output;
mod pipe;
mod records;
mod server;
mod streams;

pub use carrier::{Carrier, ConnectError, accept, connect};
pub use client::{Dial, dial, probe_when_cut};
pub use output::Log;
pub use pipe::{End, Health, Pipe, WINDOW};
pub use server::Sessions;
pub use streams::{Connection, Incoming, Stream, begin, reply, report_changes, splice};
