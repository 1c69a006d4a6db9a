//! The connection between the launcher and an agent, or between two agents: mutual TLS that carries many streams.

mod mux;
pub mod stage;
mod tls;

pub use mux::{Connection, Incoming, SILENCE_LIMIT, Stream};
pub use secmpi_proto::frame::{receive, send};
pub use tls::{Secured, accept, connect};
