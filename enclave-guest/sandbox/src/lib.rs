//! Keeps a job in: its processes, files and sockets. See `docs/reference/sandbox.md`.
//!
//! A sandbox is two processes, both copies of the host program. The *keeper* stays outside, and erases what the job
//! leaves. Its child, *init*, builds the sandbox round itself, becomes the job's user and serves [`Sandbox`]'s calls.
//! When one of the three processes dies, the others end the job.

mod automounts;
mod bind;
mod capabilities;
mod connection_attempts;
mod directory;
mod fallback;
mod fuse;
mod init;
mod keeper;
mod layout;
mod limits;
mod message;
mod mounts;
mod names;
mod netlink;
mod network;
mod plan;
mod probe;
mod processes;
mod rdma;
mod sandbox;
mod scratch;
mod seccomp;
mod serve;
mod spawn;
mod spec;
mod user;
mod view;

pub use connection_attempts::ConnectionAttempts;
pub use directory::bare_parent;
pub use keeper::init;
pub use layout::{PROGRAMS, VOLUME, VOLUME_LINK};
pub use limits::{Limits, raise_file_limit};
pub use mounts::network_file_system;
pub use network::DEVICE;
pub use probe::{Ability, probe};
pub use sandbox::{INIT_VERB, Process, Sandbox};
pub use spec::{Command, Devices, Interface, Isolation, Network, Place, Spec, Volume, Workplace};
pub use user::User;
