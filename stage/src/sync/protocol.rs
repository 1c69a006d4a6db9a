//! The messages between a synchroniser and a node. Lists and answers are those of [`crate::protocol`].

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::protocol::Time;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum SyncRequest {
    /// The node answers, and sends a list of all its paths, each with its [`Stamp`].
    List,
    /// The node gets a list of paths, and answers each with its file's digest.
    Digest,
    /// The node gets a list of paths. For each it sends an answer with an optional [`Stamp`], and a file's pieces.
    Send,
    /// The node gets a list of paths, each with the stamp that it is thought to have, and then what another node sends
    /// for those paths. It answers, and sends a list of their new stamps.
    Receive,
}

/// Enough about a path to tell whether it has changed on its node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Stamp {
    Directory {
        mode: u32,
    },
    Link(OsString),
    File {
        mode: u32,
        size: u64,
        modified: Time,
        /// A program can set a file's modification time, but not these two.
        changed: Time,
        inode: u64,
    },
}
