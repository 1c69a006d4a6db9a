//! The files of a store, and the four things that are asked of whatever keeps them.

use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;

use anyhow::Result;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::id::Id;

/// No file is read or written beyond this size. The largest hold one directory, at about 60 bytes an entry.
pub(crate) const MAX_OBJECT: u64 = 512 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Class {
    Config,
    Key,
    Lock,
    Snapshot,
    Index,
    Pack,
    /// Files on their way to their place, which restic does not look at.
    Temporary,
    /// An empty file with the ID of a pack that a job uses again, so that `prune` leaves that pack.
    Claim,
    /// What the snapshots followed that `prune` has removed.
    Lineage,
}

impl Class {
    pub fn path(self) -> &'static str {
        match self {
            Self::Config => "config",
            Self::Key => "keys",
            Self::Lock => "locks",
            Self::Snapshot => "snapshots",
            Self::Index => "index",
            Self::Pack => "data",
            Self::Temporary => "tmp",
            Self::Claim => "claims",
            Self::Lineage => "lineage",
        }
    }

    pub fn name(self, id: Id) -> Name {
        Name { class: self, id }
    }
}

/// It is shown as the file's path within the store.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Name {
    pub class: Class,
    pub id: Id,
}

impl Name {
    pub const CONFIG: Self = Self { class: Class::Config, id: Id([0; 32]) };
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { class, id } = self;
        match class {
            Class::Config => f.write_str(class.path()),
            Class::Pack => write!(f, "{}/{id:.2}/{id}", class.path()),
            _ => write!(f, "{}/{id}", class.path()),
        }
    }
}

pub(crate) trait Backend: Send + Sync + 'static {
    /// Each file with its size.
    fn list(&self, class: Class) -> Result<Vec<(Id, u64)>>;

    /// `None` if there is no such file, and fewer bytes than asked for if it ends early.
    fn read(&self, name: Name, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>>;

    /// The file appears whole or not at all, and is durable once this returns.
    fn write(&self, name: Name, bytes: Bytes) -> Result<()>;

    /// A file that is not there is no error.
    fn remove(&self, name: Name) -> Result<()>;
}

/// Whether `error` means that the store has no room, so that a file system can answer `ENOSPC` rather than `EIO`.
pub fn is_full(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}
