//! Sessions between an owner and an agent, or between two agents.
//!
//! A session is a [`Pipe`] of messages that outlasts the TLS connections that carry it. Each end keeps what it sent
//! until the other has consumed it. When a [`Carrier`] breaks or falls silent, the client makes another, with a full
//! handshake, and both ends go on where the other left off. A [`Connection`] puts many streams on a pipe.

mod buffered;
mod calls;
mod client;
mod loan;
mod pipe;
mod records;
mod retirement;
mod server;
mod streams;
mod tls;

pub use buffered::Io;
pub use calls::{CallError, accept_call, reply};
pub use client::{Dial, dial, dial_once};
pub use loan::RecordStream;
pub use pipe::{Loan, Pipe, WINDOW};
pub use retirement::{Retirements, expect_key};
pub use server::Sessions;
pub use streams::{Connection, Incoming, Stream, splice};
pub use tls::{ALTERED, Carrier, accept, classify, connect};
