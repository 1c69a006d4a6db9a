//! What all kinds of emulated node need: a switch, a packet capture and a software TPM.

mod authority;
mod capture;
mod child;
mod switch;
pub mod swtpm;

pub use authority::Authority;
pub use capture::Pcap;
pub use child::Child;
pub use switch::{Mac, Switch};
