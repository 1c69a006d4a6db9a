//! What a node's client and the server say to each other, and the limits of both.

use std::io;
use std::ops::Range;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::io::{AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::sync::mpsc::UnboundedReceiver;

/// The kernel cuts a longer write into pieces of exactly this size. It is odd, so that a piece of any other size marks
/// the end of a write, and it fits 256 pages wherever it begins.
pub(crate) const PIECE: usize = 255 * 4096 + 1;
/// A directory's listing names every chunk of its files, and must fit in memory.
pub(crate) const MAX_FILE: u64 = 2 << 40;
pub(crate) const MAX_NAME: usize = 255;
pub(crate) const ROOT: Ino = 1;

/// Never used twice in a job.
pub(crate) type Ino = u64;
/// An open file, as its client numbers it.
pub(crate) type Handle = u64;
pub(crate) type Name = ByteBuf;
/// The error is an `errno`.
pub(crate) type Answer = Result<Reply, i32>;

/// In nanoseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Time(pub i128);

#[derive(Serialize, Deserialize)]
pub(crate) enum ToServer {
    /// Writes are done in the order in which they come, and before any later request.
    Call(u64, Request),
    /// A signal has interrupted this wait for a lock.
    Cancel(u64),
    /// Every write to this file that was answered early has been sent.
    Shared(Ino),
    /// Answers the oldest [`ToClient::DropPages`] that is still open.
    PagesDropped,
    /// Answers this [`ToClient::Pause`]: all of every write that had begun has been sent.
    Paused(u64),
    /// The job has no process left on this node.
    Done,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToClient {
    Answer(u64, Answer),
    /// Another node opens this file.
    Share(Ino),
    /// Another node has changed these bytes, so the kernel is to write back and drop its pages of them.
    DropPages(Ino, Range<u64>),
    /// A snapshot is due: finish the writes that have begun, and begin no other. Pauses are numbered from 1.
    Pause(u64),
    Resume,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Lookup(Place),
    Attributes(Ino),
    Change(Ino, Changes),
    /// Makes a file at least this long.
    Extend(Ino, u64),
    ReadLink(Ino),
    /// The next entries after this name.
    List(Ino, Name),
    Make {
        place: Place,
        kind: Kind,
        mode: u32,
        target: Name,
    },
    Link(Ino, Place),
    Remove {
        place: Place,
        is_directory: bool,
    },
    Rename(Place, Place, Replace),
    Create {
        place: Place,
        mode: u32,
        handle: Handle,
        flags: i32,
    },
    Open {
        ino: Ino,
        handle: Handle,
        flags: i32,
    },
    Read {
        ino: Ino,
        offset: u64,
        size: u32,
        /// The kernel keeps these pages, and a program may change them through a mapping.
        may_be_mapped: bool,
    },
    /// Without an offset, it appends.
    Write {
        handle: Handle,
        offset: Option<u64>,
        data: ByteBuf,
    },
    /// Whole pages, of which a program has changed some bytes through a mapping.
    WriteBack {
        ino: Ino,
        offset: u64,
        pages: ByteBuf,
    },
    /// The writer was killed before the last piece of its write, which is to be taken back.
    Abandon(Handle),
    /// A process has closed one of its descriptors.
    Close {
        handle: Handle,
        owner: u64,
    },
    /// Answered once this file or directory is in the store.
    Sync(Ino),
    Release(Handle),
    Lock {
        handle: Handle,
        lock: Lock,
        waits: bool,
    },
    TestLock(Handle, Lock),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Done,
    Attributes(Attributes),
    /// There is no such name, and there will be none for this long.
    Absent(Duration),
    Opened {
        attributes: Attributes,
        is_alone: bool,
        has_writers: bool,
    },
    Data(ByteBuf),
    Entries {
        parent: Ino,
        entries: Vec<(Name, Ino, Kind)>,
        is_last: bool,
    },
    Conflict(Lock),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Place {
    pub parent: Ino,
    pub name: Name,
}

/// What a rename does to a file that has the new name.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Replace {
    Remove,
    Refuse,
    Exchange,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Kind {
    File,
    Directory,
    Symlink,
    Fifo,
    Socket,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Attributes {
    pub ino: Ino,
    pub kind: Kind,
    pub mode: u32,
    pub links: u32,
    pub size: u64,
    pub accessed: Time,
    pub modified: Time,
    /// Differs after every change, so it also serves as the file's version.
    pub changed: Time,
    /// For so long after the request was sent, no other node changes these or the name that led to them.
    pub lease: Duration,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Changes {
    pub mode: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<When>,
    pub modified: Option<When>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum When {
    Now,
    At(Time),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Lock {
    /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub kind: i32,
    /// As on Linux, these and byte-range locks do not see each other.
    pub is_flock: bool,
    pub owner: u64,
    pub pid: u32,
    pub first: u64,
    pub last: u64,
}

pub(crate) fn writes(flags: i32) -> bool {
    flags & libc::O_ACCMODE != libc::O_RDONLY
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        let nanoseconds = |span: Duration| span.as_nanos() as i128;
        Self(time.duration_since(UNIX_EPOCH).map_or_else(|before| -nanoseconds(before.duration()), nanoseconds))
    }
}

impl From<Time> for SystemTime {
    fn from(Time(time): Time) -> Self {
        let span = Duration::from_nanos_u128(time.unsigned_abs());
        if time < 0 { UNIX_EPOCH - span } else { UNIX_EPOCH + span }
    }
}

/// Writes out the frames of a queue, many at once where they are small. What comes with each is held until then.
pub(crate) async fn pump<T>(mut queue: UnboundedReceiver<(Vec<u8>, T)>, output: impl AsyncWrite) -> io::Result<()> {
    let mut output = std::pin::pin!(BufWriter::with_capacity(32 << 10, output));
    while let Some((frame, _held)) = queue.recv().await {
        output.write_all(&frame).await?;
        if queue.is_empty() {
            output.flush().await?;
        }
    }
    Ok(())
}
