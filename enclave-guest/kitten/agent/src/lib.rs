//! The agent of a Kitten VM. It answers its owner as any agent does, one job after another. The program comes with the
//! job's files, and runs as one rank, whose operating system the agent is.

mod event_loop;
mod files;
mod frames;
mod hardware;
mod host;
mod job;
mod launch;
mod platform;
mod pool;
mod rank;
mod staging;

pub use event_loop::serve;
pub use hardware::{Context, Core, Hardware};
pub use platform::Attest;
pub use pool::Pool;
