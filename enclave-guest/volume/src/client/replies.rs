//! The server's answers in the kernel's terms.

use std::time::{Duration, UNIX_EPOCH};

use fuser::{FileAttr, FileType, Generation, INodeNo, Owner};

use crate::messages::{Attributes, Kind};

/// Inode numbers are never used twice.
pub(super) const GENERATION: Generation = Generation(0);
/// Programs take this for the best size of a read or write.
pub(super) const BLOCK: u32 = 512 << 10;

/// Passes an error on to the kernel, and the expected reply to the code that follows.
macro_rules! expect_reply {
    ($answer:expr, $reply:ident, $pattern:pat => $then:expr) => {
        match $answer {
            Ok($pattern) => $then,
            other => $reply.error(other.err().unwrap_or(fuser::Errno::EIO)),
        }
    };
}
pub(super) use expect_reply;

pub(super) fn file_type(kind: Kind) -> FileType {
    match kind {
        Kind::File => FileType::RegularFile,
        Kind::Directory => FileType::Directory,
        Kind::Symlink => FileType::Symlink,
        Kind::Fifo => FileType::NamedPipe,
        Kind::Socket => FileType::Socket,
    }
}

pub(super) fn file_attr(attributes: &Attributes, Owner { uid, gid }: Owner) -> FileAttr {
    FileAttr {
        ino: INodeNo(attributes.ino),
        size: attributes.size,
        blocks: attributes.allocated.div_ceil(512),
        atime: attributes.accessed.into(),
        mtime: attributes.modified.into(),
        ctime: attributes.changed.into(),
        crtime: UNIX_EPOCH,
        kind: file_type(attributes.kind),
        perm: attributes.mode as u16,
        nlink: attributes.links,
        uid,
        gid,
        rdev: 0,
        blksize: BLOCK,
        flags: 0,
    }
}

/// To the kernel, an entry for inode 0 is a name that does not exist.
pub(super) fn absent() -> Attributes {
    let (accessed, modified, changed) = Default::default();
    let lease = Duration::ZERO;
    Attributes {
        ino: 0,
        kind: Kind::File,
        mode: 0,
        links: 0,
        size: 0,
        allocated: 0,
        accessed,
        modified,
        changed,
        lease,
    }
}
