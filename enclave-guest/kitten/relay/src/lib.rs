//! The primary VM's work: it gives the secondaries turns on the processor and moves their frames. It is not trusted.

pub mod primary;
mod relay;

pub use relay::{Board, Relay};
