//! Where a store's files are kept. Nothing here has the key.

mod access;
mod backend;
mod credentials;
mod directory;
mod location;
#[cfg(any(test, feature = "fuzzing"))]
mod memory;
pub(crate) mod relay;
pub(crate) mod renewing;
#[cfg(feature = "create")]
pub(crate) mod rustic;
mod s3;
pub(crate) mod s3_reply;
pub mod ssh;

pub use access::Objects;
pub(crate) use access::{altered, missing};
pub use backend::is_full;
pub(crate) use backend::{Class, MAX_OBJECT, Name};
pub use location::{Address, Location};
