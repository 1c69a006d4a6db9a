//! A rank: a static Linux program whose system calls the agent answers. Its threads take turns on one core.

// A rank's state.
mod descriptors;
mod load;
mod memory;
mod outcome;
mod process;
mod thread_state;
mod vm;

// Running it.
mod scheduler;
mod traffic;

// Its system calls.
mod io;
mod linux;
mod network;
mod numbers;
mod paths;
mod threads;

pub(crate) use self::outcome::End;
pub(crate) use self::process::{Event, Outside, Rank};
pub(crate) use self::scheduler::Turn;
pub(crate) use self::vm::Vm;
