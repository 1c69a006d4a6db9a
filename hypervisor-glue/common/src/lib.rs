//! What all kinds of emulated node need: the supervisor's protocol, a switch, a packet capture and a software TPM.

mod authority;
mod capture;
mod child;
mod log_end;
mod socket;
pub mod supervisor;
mod switch;
pub mod swtpm;

pub use authority::Authority;
pub use capture::Pcap;
pub use child::Child;
pub use log_end::log_end;
pub use socket::connect_in;
pub use switch::{Mac, Switch};
