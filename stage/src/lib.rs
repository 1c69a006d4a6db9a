//! Files between a job's owner and its nodes: [`stage_in`] and [`fetch`] at the owner's end, [`serve`] at a node's.
//! A node without a disk implements [`FileSystem`], and calls [`serve_from`].

mod content;
mod copy;
mod disk;
mod fetch;
mod file;
mod file_system;
mod nodes;
mod paths;
mod program;
mod program_search;
mod progress;
pub mod protocol;
mod send;
mod serve;
pub mod sources;
mod store;
pub mod sync;
mod text;
mod tree;
mod walk;

pub use copy::copy_from_peer;
pub use fetch::recording::{RecordedContents, Recording, Wanted, record, replay};
pub use fetch::{Fetch, Results, State, fetch};
pub use file::File;
pub use file_system::{FileSystem, Metadata, OpenFile, Program};
pub use nodes::Nodes;
pub use paths::{Paths, staged_arguments, suffixed};
pub use program::programs;
pub use progress::{Progress, summary};
pub use serve::{serve, serve_from};
pub use tree::{list_inputs, stage_in};
pub use walk::WalkedEntry;
