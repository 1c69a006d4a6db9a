//! The messages between launcher, agent and rank.
