//! A job's private network. IP packets from the sandbox's device go to the node that they are meant for, in a session
//! of that pair. Every other packet is refused.

mod addresses;
mod dialler;
mod refusal;
mod router;

pub use addresses::{Addresses, PREFIX, RESOLVER, address_of};
pub use dialler::Dialler;
pub use router::{Events, LAUNCHER_TOS, Router};
