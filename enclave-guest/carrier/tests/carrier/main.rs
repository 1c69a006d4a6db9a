//! Carriers and ranks' streams together, over a fabric in memory that a test can bend.

mod cluster;
mod cost;
mod lies;
mod streams;
mod wire;
