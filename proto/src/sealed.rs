//! What a node of a submitted job leaves in the cluster's storage, so that its allocation can end.
//!
//! The nodes share one store, whose key the owner has made for this job. Each writes one snapshot, which is named after
//! the node's key and holds the four files below. Owners read them days later, so their format has a version.

use serde::{Deserialize, Serialize};

use crate::status::Status;
use crate::stdio::Bytes;

pub const VERSION: u64 = 1;

/// A [`SealedStatus`], in JSON.
pub const STATUS: &str = "status";
/// The program's output, as framed [`crate::stdio::LogEntry`] up to the last.
pub const OUTPUT: &str = "output";
/// The list of the node's files, in JSON.
pub const LISTING: &str = "listing";
/// The contents of those that are results, one after the other.
pub const CONTENTS: &str = "contents";

#[derive(Serialize, Deserialize)]
pub struct SealedStatus {
    pub version: u64,
    /// The node's last.
    pub status: Status,
}

/// From an agent to the process that writes its snapshot, after the store's ticket. That process answers the ticket and
/// [`Self::Commit`], each with a `Result<(), String>`.
#[derive(Serialize, Deserialize)]
pub enum SealerInput {
    /// Begins the file of this name.
    File(String),
    Data(Bytes),
    /// All is there. Without this, no snapshot is written.
    Commit,
}
