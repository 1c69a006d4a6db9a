//! A job's private network. IP packets from the sandbox's device go to the node that they are meant for, as sectcp
//! records in a session of that pair. Every other packet is refused. A lost packet is resent by the job's own TCP.

mod addresses;
mod backlog;
mod budget;
mod connection;
mod dialler;
mod outbox;
mod packet;
mod peers;
mod reader;
mod refusal;
mod ring;
mod router;
mod worker;
mod writer;

pub use addresses::{Addresses, PREFIX, RESOLVER, address_of};
pub use backlog::SOCKET_BACKLOG_LIMIT;
pub use budget::NODE_BACKLOG_LIMIT;
pub use dialler::Dialler;
pub use packet::{LAUNCHER_TOS, Route, route};
pub use router::{Events, Router};
