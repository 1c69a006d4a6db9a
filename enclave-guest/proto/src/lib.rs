//! The messages between launcher, agent and rank.

pub mod rank;
pub mod routes;
