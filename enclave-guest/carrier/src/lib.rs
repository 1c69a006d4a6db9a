//! The carrier: the one process of a node that holds the fabric's device. It runs outside the job's sandbox, has no
//! key, and sees only what ranks have sealed.
//!
//! Ranks put segments into their rings (see `secmpi-fabric`). The [`Carrier`] sends each as one datagram, through one
//! endpoint that all ranks share, and the receiving carrier hands them to their rank in the order of sending.

mod carrier;
mod device;
mod envelope;
mod failure;
mod idle;
mod libfabric;
mod node;
mod pool;
mod port;
mod process;

pub use carrier::{Carrier, Statistics};
pub use device::{Buffer, Completion, Device, SendTicket, Sleep};
pub use failure::Failure;
pub use process::serve;
