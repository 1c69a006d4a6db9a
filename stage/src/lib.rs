//! Files between a job's owner and its nodes: [`stage_in`] and [`fetch`] at the owner's end, [`serve`] at a node's.

mod content;
mod disk;
mod fetch;
mod file;
mod nodes;
mod paths;
mod program;
mod progress;
pub mod protocol;
mod send;
mod serve;
mod store;
mod walk;

pub use fetch::{Fetch, Results, State, fetch};
pub use file::{File, Tally};
pub use nodes::Nodes;
pub use paths::{Paths, admit, staged_arguments, suffixed};
pub use program::programs;
pub use send::stage_in;
pub use serve::serve;
