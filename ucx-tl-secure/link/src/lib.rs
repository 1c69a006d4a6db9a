//! Non-blocking sectcp connections over any byte stream: dialling, queues, put, get and progress. It knows no UCX.
//!
//! A [`Link`] is one interface with all of its peers. Its owner supplies a [`Network`] and a [`Memory`], starts
//! operations, and calls [`Link::progress`] with a [`Handler`].
#![deny(unsafe_code)]

mod backoff;
mod buffer;
pub mod call;
mod channel;
mod clock;
mod connect;
mod context;
mod dial;
mod failure;
mod host;
mod link;
mod outcome;
mod pacing;
mod peer_id;
mod progress;
mod settings;
mod setup;
mod state;
#[cfg(feature = "tcp")]
#[allow(unsafe_code)]
pub mod tcp;

pub use context::Stats;
pub use failure::{Cause, Failure};
pub use host::{Handler, Memory, Network, NoMemory, Span, Stream, Token};
pub use link::Link;
pub use outcome::{Refusal, Started};
pub use peer_id::PeerId;
pub use secmpi_wire as wire;
pub use settings::Settings;
