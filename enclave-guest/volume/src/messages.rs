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

/// How long a node may cache what it was told, counted from when it asked, unless that is recalled sooner.
pub(crate) const LEASE: Duration = Duration::from_secs(5);
/// The lease where no other node can change anything.
pub(crate) const FOR_EVER: Duration = Duration::from_secs(1 << 30);
/// The longest that a kernel may believe a name without asking its node again, where another node could change it.
pub(crate) const MAX_NAME_TTL: Duration = Duration::from_secs(1);
/// A kernel counts a lifetime from when the process that asked wakes up, which is taken to be within this time.
pub(crate) const GRACE: Duration = Duration::from_secs(1);
/// Files up to this size are fetched together with their neighbours.
pub(crate) const SMALL_FILE: u64 = 32 << 10;
/// The most files that are fetched together.
pub(crate) const MAX_SMALL_FILES: usize = 32;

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
    /// Answers a [`ToClient::Recall`]. The kernel keeps other names of that directory for at most `names_left`.
    Recalled { id: u64, ino: Ino, names_left: Duration },
    /// Every file that was made early in this delegated directory has been sent, and no more will be made.
    DirectoryReturned(Ino),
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
    /// Another node is about to change this inode, and these names in it. The lease on it ends.
    Recall {
        id: u64,
        ino: Ino,
        names: Vec<Name>,
    },
    /// The node itself has changed an inode on which it has a lease.
    Changed(Attributes),
    /// The node itself has made or removed a name in a directory on which it has a lease.
    NameChanged(Place, Option<(Ino, Kind)>),
    /// The node may make files in this directory with [`Request::CreateEarly`], and give them these `numbers`.
    Delegate {
        directory: Ino,
        numbers: Range<Ino>,
        now: Time,
    },
    /// Ends a delegation.
    ReturnDirectory(Ino),
    /// A snapshot is due: finish the writes that have begun, and begin no other. Pauses are numbered from 1.
    Pause(u64),
    Resume,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Lookup {
        place: Place,
        /// Other names of the directory are to come too, with their attributes.
        wants_neighbours: bool,
    },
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
    /// The node has made and opened this file in a delegated directory, which it has given this `time`.
    CreateEarly {
        place: Place,
        ino: Ino,
        mode: u32,
        handle: Handle,
        time: Time,
    },
    /// The node has opened this file for reading, on the strength of its lease.
    Announce {
        ino: Ino,
        handle: Handle,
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
    /// All of each of these files. One that is not small, or that cannot be read, is left out.
    ReadSmallFiles(Vec<Ino>),
    /// Without an offset, it appends.
    Write {
        handle: Handle,
        offset: Option<u64>,
        data: ByteBuf,
        /// Its program may have closed the file already, so it cannot be refused for want of room.
        is_promised: bool,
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
    /// The file that has the name, if any, and what else the node may know of the directory.
    Found(Option<Attributes>, Listing),
    Opened {
        attributes: Attributes,
        is_alone: bool,
        has_writers: bool,
    },
    Data(ByteBuf),
    /// Each with its version.
    SmallFiles(Vec<(Ino, Time, ByteBuf)>),
    Entries {
        listing: Listing,
        is_last: bool,
    },
    Conflict(Lock),
}

/// Some of a directory's names.
#[derive(Serialize, Deserialize)]
pub(crate) struct Listing {
    pub directory: Attributes,
    pub parent: Ino,
    pub entries: Vec<ListingEntry>,
    /// The directory has no other names.
    pub is_whole: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ListingEntry {
    pub name: Name,
    pub ino: Ino,
    pub kind: Kind,
    pub attributes: Option<Attributes>,
}

#[derive(Clone, Serialize, Deserialize)]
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
    /// Its size without its holes.
    pub allocated: u64,
    pub accessed: Time,
    pub modified: Time,
    /// Differs after every change, so it also serves as the file's version.
    pub changed: Time,
    /// For so long after the request was sent, these and a directory's names stay true, unless the node is told.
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

impl Request {
    /// The inodes that it reads or changes as directories, if that is what they are. Its kernel may have locked them.
    pub fn directories(&self) -> [Option<Ino>; 2] {
        match self {
            Self::Lookup { place, .. }
            | Self::Make { place, .. }
            | Self::Link(_, place)
            | Self::Remove { place, .. }
            | Self::Create { place, .. } => [Some(place.parent), None],
            Self::Rename(from, to, _) => [Some(from.parent), Some(to.parent)],
            Self::Attributes(ino) | Self::Change(ino, _) | Self::List(ino, _) | Self::Sync(ino) => [Some(*ino), None],
            _ => [None, None],
        }
    }

    /// Whether the server must first know all the files that the node has open.
    pub fn depends_on_open_files(&self) -> bool {
        matches!(
            self,
            Self::Remove { .. } | Self::Rename(..) | Self::Close { .. } | Self::Lock { .. } | Self::TestLock(..)
        )
    }
}

impl Reply {
    pub fn for_each_attributes(&mut self, mut visit: impl FnMut(&mut Attributes)) {
        let (found, listing) = match self {
            Self::Attributes(attributes) | Self::Opened { attributes, .. } => (Some(attributes), None),
            Self::Found(found, listing) => (found.as_mut(), Some(listing)),
            Self::Entries { listing, .. } => (None, Some(listing)),
            _ => (None, None),
        };
        found.into_iter().for_each(&mut visit);
        if let Some(listing) = listing {
            visit(&mut listing.directory);
            listing.entries.iter_mut().filter_map(|entry| entry.attributes.as_mut()).for_each(visit);
        }
    }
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
        // A kernel counts seconds in 64 bits.
        const SECOND: i128 = 1_000_000_000;
        let time = time.clamp(i128::from(i64::MIN) * SECOND, i128::from(i64::MAX) * SECOND + (SECOND - 1));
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
