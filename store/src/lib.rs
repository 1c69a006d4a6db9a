//! A volume at rest: a restic repository on storage that nobody trusts.
//!
//! Everything here blocks, and may be called from many threads, except [`Relay::carry`] and [`serve`]. Whatever is read
//! is checked against the hash that led to it, from the snapshot's ID down, so a store can fail but never lie.
//!
//! ```text
//! owner   sends a Ticket to the node, and runs serve(stream, ..) if the node asks for that
//! node    let objects = ticket.reach().unwrap_or_else(|_| relay.objects());     and relay.carry(stream).await
//!         let store = Store::open(objects, &ticket)?;
//!         store.list(store.root())?;  store.read(&chunk)?;
//!         store.write(bytes)?;  store.write_directory(&entries)?;  store.save(root, retention)?;
//! ```

mod blobs;
mod catalog;
mod chain;
mod directory_writer;
mod entry;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod graft;
pub mod history;
mod holes;
mod id;
mod index;
mod key;
pub mod lock;
mod newest;
mod node;
mod objects;
mod pack;
mod prune;
mod repository;
mod serving;
mod snapshot;
mod store;
pub mod upkeep;
mod versions;
mod walk;

pub use jiff::Timestamp;

pub use crate::chain::Retention;
pub use crate::entry::{Chunk, Entry, HardLink, Kind, Tree, is_name};
pub use crate::id::Id;
pub use crate::key::Key;
pub use crate::objects::relay::{Access, Relay};
pub use crate::objects::{Address, Location, Objects, is_full, ssh};
pub use crate::prune::Prune;
pub use crate::repository::Repository;
pub use crate::serving::serve;
pub use crate::snapshot::Roots;
pub use crate::store::{CHUNK_SIZE, Store, Ticket, Writer};
