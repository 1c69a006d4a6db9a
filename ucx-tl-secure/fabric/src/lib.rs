//! The rings between a rank and its node's carrier, and the rank's streams over them.
//!
//! Each interface of a rank is a *port* of the carrier, with one ring in each direction. The carrier delivers
//! *segments* from one port to another, reliably and in order. [`Fabric`] makes byte streams of them, with a window
//! for each, and so is one more untrusted network to a link.
//!
//! Neither side trusts the other. Each copies a number out of the shared memory once, and checks the copy.
//! The tests are the carrier's, since they need both sides.

mod connection;
pub mod doorbell;
pub mod layout;
mod network;
mod port;
pub mod ring;
mod segment;
pub mod shared;

pub use network::{Fabric, FabricStream};
