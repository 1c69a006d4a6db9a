//! What secmpi keeps on disk and reads from it: the home directory, secret keys, and files with a format version.
#![forbid(unsafe_code)]

mod abridge;
mod error;
pub mod files;
pub mod json_file;
mod keys;
mod versioned;

pub use abridge::abridge;
pub use error::Error;
pub use files::{decode, home, read_text};
pub use keys::{load_or_create_key, owner_key};
pub use versioned::{VersionedError, versioned_toml};
