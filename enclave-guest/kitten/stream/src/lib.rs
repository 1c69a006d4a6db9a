//! Frames between Kitten VMs and their owner, and reliable byte streams over them. Nothing here is trusted for
//! secrecy or integrity: TLS and sectcp's records run on top.

pub mod calls;
mod connection;
pub mod device;
pub mod frame;
mod gate;
mod segment;
mod stack;

pub use frame::Address;
pub use gate::Gate;
pub use segment::{AGENT_PORT, port_of};
pub use stack::{Carrier, Stack, Stream};
