//! Frames between Kitten VMs and their owner, and reliable byte streams over them. Nothing here is trusted for
//! secrecy or integrity: TLS and sectcp's records run on top.

mod connection;
pub mod device;
pub mod frame;
mod segment;
mod stack;

pub use frame::Address;
pub use stack::{Carrier, Stack, Stream};
