//! The messages between launcher, agent and rank.

pub mod control;
pub mod rank;
pub mod routes;
