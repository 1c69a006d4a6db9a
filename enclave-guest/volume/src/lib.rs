//! A volume in a job: one directory that all nodes share. See `docs/reference/volumes.md`.
//!
//! One [`Server`] holds the tree, the locks and what has not reached the store. Each node's [`Mount`] passes its
//! kernel's requests there, on one ordered stream. Four rules keep the nodes' caches coherent:
//!
//! * A node caches under a lease, which is recalled before another node's change (`server::grants`).
//! * A file that is open for writing bypasses the page cache, and any other is checked against its attributes.
//! * A node answers a write before the server has it only while no other node has the file open.
//! * A mapped page is dropped when another node changes it, and merged if both have (`server::mappings`).

mod client;
mod messages;
mod server;

pub use client::Mount;
pub use server::Server;
