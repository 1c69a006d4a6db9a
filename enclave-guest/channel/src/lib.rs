//! The connection between the launcher and an agent, or between two agents: mutual TLS that carries many streams.

mod message;
mod mux;
pub mod stage;
mod tls;

pub use message::{receive, send};
pub use mux::{Connection, Incoming, SILENCE_LIMIT, Stream};
pub use tls::{Secured, accept, connect};
